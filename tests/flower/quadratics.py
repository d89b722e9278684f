"""Sites whose losses are a/2 · ‖w − b‖², so that the optimum is Σ a·b / Σ a.

Their curvatures differ, so FedAvg ends 0.19 from it, and so does a c that is not mean(c_i).
"""

import numpy as np
from flwr.client import NumPyClient

from fedscaffold_flower import FitRound, named_weights

SITES = [(1.0, -2.0), (2.0, 1.0), (3.0, 4.0), (4.0, -1.0)]
STEPS, LR = 4, 0.12


def optimum(sites=SITES, rows=None):
    a, b = np.transpose(sites)
    return np.average(b, weights=a if rows is None else a * rows)


def descend(site, w, correction):
    a, b = site
    for _ in range(STEPS):
        w = w - LR * (a * (w - b) + correction)
    return w


class Site(NumPyClient):
    def __init__(self, site, name=None, rows=1):
        self.site, self.name, self.rows = site, name, rows
        self.fails_in, self.loses_in = set(), set()
        self.received = []

    def get_properties(self, config):
        return {} if self.name is None else {"fedscaffold.name": self.name}

    def fit(self, parameters, config):
        self.received.append([array.copy() for array in parameters])
        if config["current_server_round"] in self.fails_in:
            raise ConnectionError
        result = self.train(parameters, config)
        if config["current_server_round"] in self.loses_in:
            raise ConnectionError
        return result

    def loss(self, w):
        return float(np.mean(self.site[0] / 2 * (w - self.site[1]) ** 2))


class KeepingSite(Site):
    """Keeps its own variate, which starts as the first that it is sent. Algorithm 1, option II."""

    c_i = None

    def train(self, parameters, config):
        x, c = self.unpack(parameters)
        y = descend(self.site, x, c - self.c_i)
        change = (x - y) / (STEPS * LR) - c
        self.c_i = self.c_i + change
        return [y, change], self.rows, {}

    def evaluate(self, parameters, config):
        return self.loss(self.unpack(parameters)[0]), 1, {}

    def unpack(self, parameters):
        if self.c_i is None:
            self.c_i = parameters[1]
        return parameters


class StatelessSite(Site):
    def train(self, parameters, config):
        round = FitRound(parameters, config)
        y = descend(self.site, round.weights["0"], round.correction["0"])
        round.submit({"0": y}, lr_sum=STEPS * LR, examples=self.rows)
        return round.result()

    def evaluate(self, parameters, config):
        return self.loss(named_weights(parameters, config)["0"]), 1, {}

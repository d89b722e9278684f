"""A job and its sites, which one thread drives through the public API."""

from contextlib import contextmanager

import numpy as np

from fedscaffold import Client


def filled(value, dtype=np.float64, shape=(3,)):
    return {"w": np.full(shape, value, dtype)}


class Federation:
    """Makes each site's `Client` at its first use."""

    def __init__(self, address, job, **client_options):
        self.address, self.job = address, job
        self.client_options = client_options
        self.clients = {}

    def __getitem__(self, name):
        if name not in self.clients:
            self.join(name)
        return self.clients[name]

    def join(self, *names, **options):
        for name in names:
            self.die(name)
            self.clients[name] = Client(
                self.address,
                job=self.job.name,
                name=name,
                **{"retry_timeout": 30} | self.client_options | options,
            )
        return self

    def die(self, name):
        """The site goes silent, as if its machine had crashed."""
        if client := self.clients.pop(name, None):
            client.close()

    def fetch(self, name):
        return self[name].fetch_round(timeout=60)

    def answer(self, *names, step=1.0):
        """Each site moves every weight by `step`, in the next round that invites it."""
        for name in names:
            round = self.fetch(name)
            moved = {key: value + step for key, value in round.weights.items()}
            assert submit_anyway(round, moved, lr_sum=1).status == "accepted"

    def run_round(self, trainers, invited=None):
        """One round of a manual job. `trainers` maps a name to a function that submits."""
        for name in trainers:
            self[name]
        self.job.open_round(invited or list(trainers))
        for name, train in trainers.items():
            assert train(self.fetch(name)).status == "accepted"
        return self.job.close_round()

    def invite(self, name="a"):
        """Opens a round for one member of a manual job, and fetches it."""
        self[name]
        self.job.open_round([name])
        return self.fetch(name)

    @contextmanager
    def torch_round(self, model, optimizer, name="a", **options):
        """A whole round of one member, around a `train` block. Leaves its `summary`."""
        from fedscaffold.torch import train

        with train(self.invite(name), model, optimizer, **options) as run:
            yield run
        self.summary = self.job.close_round()

    def set_variate(self, name, value):
        self.run_round({name: giving("variate", value)})

    def make_correction_one(self):
        """Leaves c = 1, and c_i = 0 for member "a"."""
        self.join("a").set_variate("other", 2.0)
        return self

    def close(self):
        for name in list(self.clients):
            self.die(name)


def submit_anyway(round, weights, **arguments):
    """Submits weights that were made up, and so owe nothing to the round's correction."""
    assert round.correction is not None
    return round.submit(weights, **arguments)


def returning(value):
    """A site whose weights all end at `value`."""

    def train(round):
        weights = {name: np.full_like(array, value) for name, array in round.weights.items()}
        return submit_anyway(round, weights, lr_sum=1)

    return train


def giving(form, value):
    """A site that leaves the weights alone, and sends `value` as a variate or its change."""

    def train(round):
        variates = {name: np.full_like(array, value) for name, array in round.correction.items()}
        return round.submit(round.weights, **{form: variates})

    return train


def descending(gradient, steps=1, lr=0.1):
    """Plain SGD on the one tensor "w"."""

    def train(round):
        w = round.weights["w"]
        for _ in range(steps):
            w -= lr * (gradient(w) + round.correction["w"])
        return round.submit({"w": w}, lr_sum=steps * lr)

    return train

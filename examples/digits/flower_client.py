"""flower_client.py HOST:PORT SITE: a Flower client, which keeps no SCAFFOLD state."""

import sys

from flwr.client import NumPyClient, start_client
from task import LEARNING_RATE, STEPS, Shard

from fedscaffold_flower import FitRound


class DigitsClient(NumPyClient):
    def __init__(self, site: str) -> None:
        self.site, self.shard = site, Shard(site)

    def get_properties(self, config: dict) -> dict:
        return {"fedscaffold.name": self.site}

    def fit(self, parameters: list, config: dict) -> tuple:
        round = FitRound(parameters, config)
        ((name, w),) = round.weights.items()
        w = self.shard.train(w, round.correction[name])
        round.submit({name: w}, lr_sum=STEPS * LEARNING_RATE, examples=self.shard.size)
        return round.result()

    def evaluate(self, parameters: list, config: dict) -> tuple:
        loss, accuracy = self.shard.loss_and_accuracy(parameters[0])
        return loss, self.shard.size, {"accuracy": accuracy}


start_client(server_address=sys.argv[1], client=DigitsClient(sys.argv[2]).to_client())

"""Flower's FedAvg."""

from flwr.common import ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.strategy import FedAvg

from benchmarks.rounds import flower_peer
from benchmarks.rounds.workload import Workload


def make_server(workload: Workload) -> Server:
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=workload.sites,
        min_available_clients=workload.sites,
        initial_parameters=ndarrays_to_parameters(list(workload.model().values())),
    )
    return Server(client_manager=SimpleClientManager(), strategy=strategy)


if __name__ == "__main__":
    flower_peer.main(make_server)

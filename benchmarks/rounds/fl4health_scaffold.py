"""FL4Health's Scaffold strategy. It runs in .venv-interop."""

import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import Server

from benchmarks.rounds import flower_peer
from benchmarks.rounds.workload import Workload


def make_server(workload: Workload) -> Server:
    # Imported here, so that the sites do not load torch.
    from fl4health.client_managers.fixed_without_replacement_manager import (
        FixedSamplingByFractionClientManager,
    )
    from fl4health.strategies.scaffold import Scaffold

    weights = list(workload.model().values())
    strategy = Scaffold(
        fraction_evaluate=0,
        min_available_clients=workload.sites,
        initial_parameters=ndarrays_to_parameters(weights),
        initial_control_variates=ndarrays_to_parameters([np.zeros_like(w) for w in weights]),
    )
    return Server(client_manager=FixedSamplingByFractionClientManager(), strategy=strategy)


if __name__ == "__main__":
    flower_peer.main(make_server)

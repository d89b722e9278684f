"""A Flower server with a given strategy, and a client that hands back what it got."""

import logging
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays
from flwr.server import Server, ServerConfig, start_server

from benchmarks.rounds.workload import Workload

_LARGEST_MESSAGE = 2**31 - 1


class Echo(NumPyClient):
    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict]:
        return parameters, 1, {}


def main(make_server: Callable[[Workload], Server]) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    role, workload = sys.argv[1], Workload.from_argument(sys.argv[2])
    if role == "server":
        _serve(make_server(workload), workload)
        return
    start_client(
        server_address=role,
        client=Echo().to_client(),
        insecure=True,
        grpc_max_message_length=_LARGEST_MESSAGE,
    )


def _serve(server: Server, workload: Workload) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    fit, fit_round = server.fit, server.fit_round

    def announced_fit(*arguments: Any, **options: Any) -> Any:
        print("listening on", address, flush=True)
        return fit(*arguments, **options)

    def timed_round(*arguments: Any, **options: Any) -> Any:
        down = sum(map(len, server.parameters.tensors))
        outcome = fit_round(*arguments, **options)
        results, _ = outcome[2]
        if len(results) != workload.sites:
            raise RuntimeError(f"a round counted {len(results)} sites")
        up = sum(map(len, results[0][1].parameters.tensors))
        print("round", time.time(), down, up, flush=True)
        return outcome

    server.fit, server.fit_round = announced_fit, timed_round
    start_server(
        server_address=address,
        server=server,
        config=ServerConfig(num_rounds=workload.all_rounds + 1000),
        grpc_max_message_length=_LARGEST_MESSAGE,
    )

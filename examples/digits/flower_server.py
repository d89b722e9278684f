"""flower_server.py HOST:PORT: a Flower server whose strategy keeps its state in the service.

Run again, it takes the same job further.
"""

import sys

from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from settings import ACCESS, JOB, ROUNDS
from task import SITES, initial_weights

from fedscaffold_flower import Scaffold

strategy = Scaffold(
    initial_parameters=ndarrays_to_parameters([initial_weights()]),
    trainable=[0],
    min_available_clients=len(SITES),
    variates_on="service",
    ask_names=True,
    job=f"{JOB}-flower",
    **ACCESS,
)
start_server(server_address=sys.argv[1], config=ServerConfig(num_rounds=ROUNDS), strategy=strategy)

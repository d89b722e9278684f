import random

import pytest

from fedscaffold_flower import Scaffold, serverapp
from tests.flower.in_process import packed


@pytest.fixture(autouse=True)
def _repeatable_sampling():
    random.seed(0)


@pytest.fixture
def on_service(service, job_name):
    """Makes strategies for one job of the shared service, and closes them."""
    made = []

    def make(kind, **arguments):
        made.append(kind(**{"address": service.address, "job": job_name} | arguments))
        return made[-1]

    yield make
    for strategy in made:
        strategy.close()


@pytest.fixture
def scaffold(on_service):
    """By default, one tensor whose weights and variates start at zero."""

    def make(**arguments):
        if "model" not in arguments:
            arguments = {"initial_control_variates": packed(0)} | arguments
        return on_service(Scaffold, **{"initial_parameters": packed(0)} | arguments)

    return make


@pytest.fixture
def message_scaffold(on_service):
    return lambda **arguments: on_service(serverapp.Scaffold, **arguments)

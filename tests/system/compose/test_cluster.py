import json
import secrets
from contextlib import ExitStack

import numpy as np
import pytest

from fedscaffold import TLS, Client
from testbed.cluster import initdb, weed
from tests.support.waiting import eventually
from tests.system.compose.stack import Stack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

REPLICAS = ("replica-1", "replica-2", "replica-3")


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path)
    stack.environment |= {
        "COMPOSE_FILE": "docker-compose.yml:tests/system/compose/without-a-registry.yml",
        "COMPOSE_PROFILES": "cluster",
        "CLUSTER_PASSWORD": secrets.token_hex(16),
        "POSTGRES_PROGRAMS": str(initdb().parent),
        "WEED": str(weed()),
    }
    yield stack
    stack.remove()


def test_the_cluster_profile_closes_rounds_on_dask_and_outlives_a_replica(stack):
    stack.compose("up", "--detach", "--build", *REPLICAS)
    stack.compose("cp", "replica-1:/credentials/.", stack.credentials)
    stack.address = [stack.compose("port", name, 50051).stdout.strip() for name in REPLICAS]
    eventually(lambda: "Registered to" in stack.logs("dask-worker"), timeout=300)
    with stack.coordinator() as admin, ExitStack() as sites:
        job, tls = (
            admin.create_job("job", {"w": np.zeros(2)}, manual=True),
            TLS(ca=stack.credentials / "ca.crt"),
        )
        clients = {
            step: sites.enter_context(
                Client(address, job="job", name=name, token=job.issue_token(name), tls=tls)
            )
            for step, name, address in [(1, "a", stack.address), (3, "b", stack.address[2])]
        }
        for number in (1, 2):
            job.open_round()
            for step, client in clients.items():
                round = client.fetch_round()
                round.submit({"w": round.weights["w"] + step - round.correction["w"]}, lr_sum=1)
            if number == 2:
                stack.compose("kill", "replica-1")
            job.close_round()
        assert job.weights()["w"].tolist() == [4, 4]
    assert "closes the round itself" not in stack.logs(*REPLICAS)


def test_the_cluster_profile_is_valid_and_publishes_only_its_replicas(tmp_path):
    config = Stack(tmp_path).compose("--profile", "cluster", "config", "--format", "json").stdout
    services = json.loads(config)["services"]
    published = {name for name, service in services.items() if "ports" in service}
    assert published == {"service", "replica-1", "replica-2", "replica-3"}
    for name in ("postgres", "s3", "dask-scheduler", "dask-worker"):
        assert list(services[name]["networks"]) == ["cluster"]

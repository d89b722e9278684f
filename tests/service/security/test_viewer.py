import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedscaffold import Evaluation, InvalidRequest, PermissionDenied, Unauthenticated
from fedscaffold._tooling import manifest_of
from fedscaffold.v1 import coordinator_pb2 as pb
from fedscaffold.v1.aggregation_pb2 import JobRef
from fedscaffold.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from fedscaffold_service.cli.service.serve import SecurityOptions
from fedscaffold_service.rpc.rotation import Credentials
from fedscaffold_service.security.directory import CredentialsDirectory
from fedscaffold_service.security.provisioning import provision
from tests.support.deployment import WEIGHTS, Deployment, bearer
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_way_out")

CONFIG = {"password": "hunter2"}


@pytest.fixture
def job(deployment, job_name):
    job = deployment.coordinator.create_job(
        job_name, WEIGHTS, rounds=1, min_clients=1, config=CONFIG
    )
    client = deployment.client(job, "a")
    for round in client.rounds(evaluate=lambda _: Evaluation(loss=0.5, examples=10)):
        round.submit(WEIGHTS, lr_sum=1)
    job.wait(60)
    return job


def test_a_viewer_reads_progress_and_results_and_no_tensor(deployment, job):
    seen = deployment.new_coordinator(deployment.keys.viewer_token).job(job.name)
    assert seen.history() == list(seen.watch()) == job.history()
    assert [(each.model, each.loss) for each in seen.evaluations()] == [(0, 0.5), (1, 0.5)]
    assert list(seen.wait().members) == ["a"]
    assert (seen.status().options.config, job.status().options.config) == ({}, CONFIG)
    for refused in (seen.weights, seen.variates, seen.finish, lambda: manifest_of(seen)):
        with pytest.raises(PermissionDenied, match="viewer token"):
            refused()


def test_no_status_on_the_wire_holds_the_config_for_a_viewer(deployment, job):
    stub, name = CoordinatorServiceStub(deployment.channel()), JobRef(name=job.name)
    for token, shown in ((deployment.admin_token, True), (deployment.viewer_token, False)):
        as_caller = {"metadata": bearer(token)}
        for replies in (
            [stub.GetJob(pb.GetJobRequest(job=name), **as_caller)],
            stub.ListJobs(pb.ListJobsRequest(), **as_caller),
            stub.WatchJob(pb.WatchJobRequest(job=name), **as_caller),
        ):
            assert any(b"hunter2" in each.SerializeToString() for each in replies) == shown


def test_a_directory_with_only_the_viewer_token_serves_commands(deployment, job, command, tmp_path):
    for path in (deployment.keys.ca, deployment.keys.viewer_token):
        shutil.copy(path, tmp_path)
    flags = ("--address", deployment.address, "--credentials", tmp_path)
    assert job.name in command("job", "list", *flags).out
    assert command("health", *flags).status == 0
    assert "viewer token" in command("job", "finish", job.name, *flags).err


def test_a_new_viewer_token_ends_the_old_ones_calls_and_spares_the_admin(command, tmp_path):
    with Deployment(tmp_path) as deployment, ThreadPoolExecutor(1) as pool:
        deployment.coordinator.create_job("j", WEIGHTS)
        waiting = pool.submit(deployment.new_coordinator(deployment.viewer_token).job("j").wait, 50)
        eventually(lambda: deployment.metric("open_calls") == 1)
        assert command("token", "rotate-viewer", "--credentials", deployment.keys.path).status == 0
        assert isinstance(waiting.exception(60), Unauthenticated)
        assert len(deployment.new_coordinator(deployment.viewer_token).jobs()) == 1
        assert len(deployment.coordinator.jobs()) == 1
        eventually(lambda: deployment.audit()[-1]["event"] == "viewer_token_changed")


def test_a_directory_without_a_viewer_token_serves_and_init_adds_one(tmp_path):
    provision(keys := CredentialsDirectory(tmp_path), [])
    keys.viewer_token.unlink()
    viewer = Credentials(SecurityOptions(credentials=tmp_path).protection()).viewer
    assert viewer.hash is None
    assert provision(keys, []) == [keys.viewer_token]
    assert viewer.reload()


@pytest.mark.parametrize(
    ("admin", "viewer", "message"),
    [
        (None, "token", "needs an admin token"),
        ("token", "token", "must differ"),
        ("token", "missing", "cannot read the token file"),
    ],
)
def test_a_viewer_token_that_would_mislead_stops_the_start(tmp_path, admin, viewer, message):
    (tmp_path / "token").write_text("x" * 32)
    options = SecurityOptions(
        admin_token_file=admin and tmp_path / admin, viewer_token_file=tmp_path / viewer
    )
    with pytest.raises(InvalidRequest, match=message):
        Credentials(options.protection())

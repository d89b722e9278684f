from dataclasses import replace

import numpy as np
import pytest

from fedscaffold import (
    Client,
    InvalidOption,
    JobExists,
    MemberEvicted,
    PermissionDenied,
    Unauthenticated,
)
from fedscaffold._tooling import connection_of, manifest_of, reference_of
from fedscaffold.v1 import coordinator_pb2 as pb
from tests.service.maintenance.jobs import job_in_mid_round, tensors_of, train
from tests.support.federation import filled, returning


def as_bytes(tensors):
    return {name: (array.dtype, array.tobytes()) for name, array in tensors.items()}


def test_a_fork_has_the_model_kinds_and_options_and_outlives_its_source(
    service, coordinator, job_name
):
    job = job_in_mid_round(coordinator, service.address, job_name)
    before, options = tensors_of(job), job.status().options
    fork = job.fork(f"{job_name}-fork", 1, seed=7)
    assert (tensors_of(job), manifest_of(fork)) == (before, manifest_of(job))
    expected = as_bytes(job.weights(1))
    job.delete()
    assert as_bytes(fork.weights()) == expected
    status = fork.status()
    assert (status.model, fork.history(), fork.evaluations()) == (0, [], [])
    assert {(each.state, each.examples) for each in status.members.values()} == {("invited", None)}
    assert status.options == replace(options, seed=7)
    assert (status.options.config, set(fork.variates()["big"])) == ({"note": "é"}, {0.5})
    fork.enroll("a", examples=1)
    fork.open_round()
    train(service.address, fork.name, "a")
    assert fork.close_round().counted == ["a"]


def test_a_fork_may_start_from_the_average_and_correct_other_tensors(federate, job_name):
    weights = {"body": np.zeros(2), "head": np.zeros(2)}
    federation = federate(weights, tied={"alias": "head"}, averaging=0.25)
    federation.run_round({"a": returning(8)})
    fork = federation.job.fork(job_name, "average", corrected=["head"], averaging=None)
    assert {name: w[0] for name, w in fork.weights().items()} == {"body": 2, "head": 2, "alias": 2}
    assert (list(fork.variates()), fork.status().options.averaging) == (["head"], None)


def test_initial_variates_go_with_fedavg_and_refuse_other_corrected_tensors(federate, job_name):
    tensors = {"body": np.ones(2), "head": np.ones(2)}
    job = federate(tensors, initial_variates=tensors).job
    with pytest.raises(InvalidOption, match="initial_variates"):
        job.fork(job_name, corrected=["head"])
    assert job.fork(job_name, algorithm="fedavg").status().options.algorithm == "fedavg"


def test_it_admits_the_identities_but_no_token_and_nobody_evicted(service, coordinator, job_name):
    tokens = {name: coordinator.issue_token(name) for name in ("kept", "evicted", "revoked")}
    job = coordinator.create_job(job_name, filled(0), sites=list(tokens))
    tokens["own"] = job.issue_token("own")
    job.enroll("stranger")
    for name in ("evicted", "stranger"):
        job.evict(name)
    job.revoke_token("revoked")
    fork = job.fork(f"{job_name}-fork")

    def join(name):
        Client(service.address, job=fork.name, name=name, token=tokens.get(name)).close()

    join("kept")
    for name, error in [
        ("evicted", MemberEvicted),
        ("stranger", MemberEvicted),
        ("revoked", PermissionDenied),
        ("own", (PermissionDenied, Unauthenticated)),
    ]:
        with pytest.raises(error):
            join(name)
    assert fork.status().enrolled == 1


def test_a_repeat_succeeds_after_its_model_has_gone_and_another_request_does_not(
    federate, coordinator, job_name
):
    federation = federate(keep_models=1)
    job, stub = federation.job, connection_of(coordinator).coordinator
    request = pb.ForkJobRequest(job=reference_of(job), name=job_name, model=0, request_id="same")
    first = stub.ForkJob(request)
    federation.run_round({"a": returning(1)})
    assert stub.ForkJob(request) == first
    with pytest.raises(JobExists):
        job.fork(job_name)


def test_a_job_that_corrects_some_tensors_forks_to_fedavg(federate):
    job = federate(corrected=["w"]).job
    assert job.fork(f"{job.name}-fedavg", algorithm="fedavg").status().options.corrected is None

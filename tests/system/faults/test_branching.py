"""Cuts the power at every step of a rollback and of a fork."""

import shutil
import signal
from contextlib import suppress

import pytest

from fedscaffold import Coordinator, FedScaffoldError
from fedscaffold_service.backends import open_store
from tests.support.serving import blobs_in, serving
from tests.support.waiting import eventually
from tests.system.faults.power_cut import DoomedService

ACTIONS = {"rollback": lambda job: job.rollback(1), "fork": lambda job: job.fork("fork")}
# The total, three variates, an update's two blobs, two moments, the average and the old model.
DELETIONS = {"rollback": 10, "fork": 0}


def act(service, action):
    with Coordinator(service.address, retry_timeout=0) as coordinator:
        job = coordinator.job("job")
        service.arm()
        ACTIONS[action](job)


def everything_in(state_dir):
    found = {}
    with serving(state_dir) as address, Coordinator(address) as coordinator:
        for job in coordinator.jobs():
            status = job.status()
            tensors = [job.weights(model) for model in (*status.kept_models, "average")]
            enrolled = [name for name, each in status.members.items() if each.state == "enrolled"]
            tensors += map(job.variates, [None, *enrolled])
            attempts = [
                (s.number, s.attempt, s.rolled_back_to) for s in job.history(discarded=True)
            ]
            arrays = [hash(each["w"].tobytes()) for each in tensors]
            found[job.name] = status.model, status.submitted, list(status.members), attempts, arrays
    with open_store(state_dir) as store:
        assert {path.name for path in blobs_in(state_dir)} == store.named_blobs()
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("action", ACTIONS)
def test_a_power_cut_at_any_step_leaves_all_of_it_or_none(adam_round, tmp_path, action):
    def copy(name):
        return shutil.copytree(adam_round.directory, tmp_path / name)

    before = everything_in(copy("before"))
    with DoomedService(whole := copy("whole"), None) as service:
        act(service, action)
        eventually(lambda: service.steps().count("after deletion") == DELETIONS[action])
        steps = service.steps()
    after, committed = everything_in(whole), steps.index("after commit")
    assert (before != after, steps.count("after commit")) == (True, 1)
    for step, label in enumerate(steps):
        with DoomedService(crashed := copy(f"state-{step}"), step) as service:
            with suppress(FedScaffoldError):
                act(service, action)
                assert step > committed, "it was acknowledged before its commit"
            service.process.join(60)
            assert service.process.exitcode == -signal.SIGKILL, (step, label)
        assert everything_in(crashed) == (before if step < committed else after), (step, label)
        shutil.rmtree(crashed)

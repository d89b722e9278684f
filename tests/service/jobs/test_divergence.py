"""A job whose updates grow without bound."""

import numpy as np
import pytest

from fedscaffold import JobFailed
from tests.support.federation import submit_anyway


def train(round, centre, momentum):
    w, velocity = round.weights["w"], 0
    for _ in range(30):
        velocity = momentum * velocity + w - centre + round.correction["w"]
        w -= 0.01 * velocity
    round.submit({"w": w}, lr_sum=30 * 0.01)


def run(sites, rounds, momentum):
    for _ in range(rounds):
        train(sites.fetch("a"), 0, momentum)
        train(sites.fetch("b"), 8, momentum)


def test_lr_sum_with_momentum_fails_the_job_which_keeps_its_last_sound_model(federate):
    sites = federate(manual=False, rounds=60).join("a", "b")
    with pytest.raises(JobFailed, match=r"diverging.*lr_sum with momentum") as failure:
        run(sites, 60, momentum=0.9)
    sound = sites.job.status().kept_models[0]
    assert f"Model {sound} is the last sound one" in str(failure.value)
    assert np.abs(sites.job.weights(sound)["w"] - 4).max() < 4
    sites.job.configure(config={"momentum": 0})
    assert sites.job.status().state == "failed"
    copy = sites.job.rollback(sound)
    run(sites, 60 - copy, momentum=0)
    status = sites.job.wait(30)
    assert status.kept_models == (58, 59, 60)
    assert f"rollbacks took {copy - sound} of its rounds, so raise rounds" in status.detail
    np.testing.assert_allclose(sites.job.weights()["w"], 4, atol=1e-4)


def take(sites, steps):
    for step in steps:
        round = sites.fetch("a")
        submit_anyway(round, {"w": round.weights["w"] + step}, lr_sum=1)
    return sites.job.wait(30)


@pytest.mark.parametrize(
    "steps",
    [
        [*np.geomspace(1e-9, 1, 10), *[0.9] * 10],  # a warm-up
        [1, 1, 1e7, *[1] * 3],  # one bad round
        [1e6] * 5,
    ],
)
def test_updates_that_only_start_small_or_jump_once_are_no_divergence(federate, steps):
    status = take(federate(manual=False, min_clients=1, rounds=len(steps)), steps)
    assert (status.detail, len(status.kept_models)) == (f"finished at model {len(steps)}", 3)


def test_a_job_that_ends_while_its_updates_grow_says_so(federate):
    status = take(federate(manual=False, min_clients=1, rounds=5), [1e-3, 1e-2, 0.1, 1, 10])
    assert "it may be diverging" in status.detail
    assert status.kept_models == (1, 3, 4, 5)

import numpy as np
import pytest

from tests.support.waiting import eventually
from tests.system.compose import digits
from tests.system.compose.stack import docker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SITES = ("site-1", "site-2", "site-3")
ROUNDS = 300


def start_demo(stack, admin, name):
    stack.environment["DIGITS_JOB"] = name
    stack.compose("--profile", "demo", "up", "--detach")
    return admin.job(name)


def final_model(stack, job):
    assert job.wait(timeout=600).model == ROUNDS
    assert [stack.exit_status(name) for name in (*SITES, "coordinator")] == [0, 0, 0, 0]
    assert job.status().options.secure_aggregation
    assert all(
        each.counted == list(SITES) and not each.variates_restarted for each in job.history()
    )
    return job.weights()["w"]


def interrupt_site_3(stack, job, verb):
    """Returns once the open round waits for this site alone, at whichever step of its sum."""
    container = stack.container("site-3")
    eventually(lambda: job.status().model >= 5, timeout=300)
    docker(verb, container)
    status = eventually(lambda: (s := job.status()).waiting_for == ("site-3",) and s)
    assert (status.state, status.submitted >= 2) == ("running", True)
    return container


@pytest.fixture(scope="module")
def undisturbed(stack, admin, profile_images):
    return final_model(stack, start_demo(stack, admin, "undisturbed"))


def test_the_demo_trains_the_expected_model(stack, undisturbed):
    np.testing.assert_allclose(undisturbed, digits.scaffold(ROUNDS), rtol=0, atol=1e-11)
    optimum = digits.pooled_optimum()
    assert np.linalg.norm(undisturbed - optimum) < 1e-4 * np.linalg.norm(optimum)
    assert f"model {ROUNDS}: loss" in stack.logs("coordinator")


def test_each_site_has_its_own_invitation_and_no_log_has_a_token(stack, undisturbed):
    project = stack.environment["COMPOSE_PROJECT_NAME"]
    for site in SITES:
        mounts = stack.inspect(site)["Mounts"]
        found = {each["Name"]: each["RW"] for each in mounts}
        assert found == {f"{project}_{site}": False, f"{project}_{site}-state": True}
    look = ["run", "--rm", "-T", "--no-deps", "--entrypoint", "find", "site-2"]
    found = stack.compose(*look, "/invitation", "/credentials", "/sites", "-type", "f").stdout
    assert found.split() == ["/invitation/site.json"]
    logs = stack.logs()
    assert "site-2 has joined" in logs
    assert "fedscaffold-admin." not in logs
    assert "fedscaffold-site." not in logs


def test_a_site_that_is_killed_and_restarted_leaves_the_same_model(stack, admin, undisturbed):
    job = start_demo(stack, admin, "site-killed")
    docker("start", interrupt_site_3(stack, job, "kill"))
    assert final_model(stack, job).tobytes() == undisturbed.tobytes()


def test_a_service_killed_in_mid_round_resumes_to_the_same_model(stack, admin, undisturbed):
    job = start_demo(stack, admin, "service-killed")
    paused = interrupt_site_3(stack, job, "pause")
    stack.compose("kill", "service")
    stack.compose("rm", "--force", "service")
    stack.compose("up", "--detach", "service")
    assert job.status().waiting_for == ("site-3",)
    docker("unpause", paused)
    assert final_model(stack, job).tobytes() == undisturbed.tobytes()

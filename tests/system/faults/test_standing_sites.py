"""`fedscaffold site run`, with real processes."""

import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from fedscaffold import TLS, Coordinator
from fedscaffold_service.security.directory import CredentialsDirectory
from fedscaffold_service.security.provisioning import provision
from testbed.service import ServiceProcess
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MEANS = {"a": 1.0, "b": 5.0, "c": 12.0}
ROWS = {"a": 10, "b": 20, "c": 30}
PROGRAM = f"""
import os, time
from fedscaffold import Client, Evaluation

with Client.from_environment() as client:
    assert os.environ["FEDSCAFFOLD_SITE_KEY"] == str(client.state_dir.parents[2] / "signing.key")
    (client.state_dir / f"{{os.getpid()}}.pid").touch()
    if client.name == client.config.get("fails_at"):
        raise KeyError("Smith")
    time.sleep(client.config.get("sleep", 0))
    mean, rows = {MEANS}[client.name] * client.config["scale"], {ROWS}[client.name]
    if client.config.get("sums"):
        client.submit_sums({{"n": mean}}, examples=rows)
    result = Evaluation(loss=mean, examples=rows, sums={{"n": mean}})
    for round in client.rounds(evaluate=lambda _: result):
        w = round.weights["w"]
        w -= 0.5 * (w - mean + round.correction["w"])
        round.submit({{"w": w}}, lr_sum=0.5, examples=rows)
"""


class Consortium:
    def __init__(self, root, stack):
        self.root, self.runners = root, {}
        provision(keys := CredentialsDirectory(root / "credentials"), [])
        flags = ("--credentials", keys.path)
        self.service = stack.enter_context(ServiceProcess(root / "service", *flags))
        self.access = ("--address", self.service.address, *flags)
        self.coordinator = stack.enter_context(
            Coordinator(self.service.address, token=keys.admin_token, tls=TLS(ca=keys.ca))
        )
        (root / "program.py").write_text(PROGRAM)
        stack.callback(self.close)

    def create(self, name, sites, scale=1, config=(), **options):
        options = {"rounds": 3, "config": {"scale": scale, **dict(config)}} | options
        options["secure_aggregation"] = len(sites) > 2
        return self.coordinator.create_job(name, {"w": np.zeros(1)}, sites=sites, **options)

    def start(self, site, *flags):
        arguments = ["site", "run", f"invitations/{site}.json", "--state-dir", site, *flags]
        command = [*arguments, "--patience", "2", "--", sys.executable, "program.py"]
        with (self.root / f"{site}.log").open("a") as log:
            self.runners[site] = subprocess.Popen(
                [sys.executable, "-m", "fedscaffold_service", *command], cwd=self.root, stderr=log
            )

    def programs(self, site):
        """The live processes of the site's programs."""
        pids = (int(path.stem) for path in self.root.glob(f"{site}/jobs/*/state/*.pid"))
        return [pid for pid in pids if _is_alive(pid)]

    def close(self):
        for runner in self.runners.values():
            runner.terminate()
        for runner in self.runners.values():
            runner.wait()


def _is_alive(pid):
    with suppress(OSError), open(f"/proc/{pid}/cmdline") as line:
        return "program.py" in line.read()
    return False


@pytest.fixture
def consortium(tmp_path, command):
    with ExitStack() as stack:
        made = Consortium(tmp_path, stack)
        flags = (*made.access, "--output-dir", tmp_path / "invitations")
        made.invite = lambda *sites: command("site", "invite", *sites, *flags)
        made.invite(*MEANS)
        yield made


def test_twenty_jobs_over_three_sites_end_at_the_right_model_whatever_is_killed(consortium):
    chance = random.Random(0)
    for site in MEANS:
        consortium.start(site)
    jobs = [consortium.create(f"job {n}/20", list(MEANS), scale=n) for n in range(20)]
    for number, job in enumerate(jobs):
        site = chance.choice(list(MEANS))
        if number % 4 == 1:
            for pid in eventually(lambda site=site: consortium.programs(site)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        elif number in (3, 15):
            consortium.runners[site].kill()
            consortium.runners[site].wait()
            consortium.start(site)
        elif number == 10:
            consortium.service.kill()
            consortium.service.start()
        job.wait(120)
        assert all(len(consortium.programs(each)) <= 1 for each in MEANS)
    pooled = np.average(list(MEANS.values()), weights=list(ROWS.values()))
    for scale, job in enumerate(jobs):
        # Each round's one step of 0.5 halves the distance to the pooled mean.
        np.testing.assert_allclose(job.weights()["w"], scale * pooled * (1 - 0.5**3), atol=1e-9)
        assert [summary.counted for summary in job.history()] == [list(MEANS)] * 3
        assert list(job.evaluations()[-1].members) == list(MEANS)
    assert len(list(consortium.root.glob("a/jobs/*/log"))) == 20


def test_jobs_that_cannot_run_say_why_and_do_not_hold_up_the_next(consortium):
    policy = consortium.root / "policy.toml"
    policy.write_text('min_sites = 2\n[programs]\nquits = ["true"]\n')
    create, alone = consortium.create, {"min_clients": 1}
    unknown = create("unknown", ["a"], program="rm -rf", **alone)
    lonely = create("lonely", ["a", "c"])
    good = create("good", ["a", "b"])
    consortium.start("a", "--policy", policy, "--parallel", "1")
    consortium.start("b")
    good.wait(120)
    assert "not joined yet: 'c'" in lonely.status().detail
    assert unknown.status().detail.startswith("'a' failed: its policy (programs) has no program")
    lonely.delete()

    def failure_of(job):
        eventually(lambda: job.status().members["a"].stopped)
        status = job.status()
        job.delete()
        return status

    assert failure_of(create("quits", ["a"], program="quits")).members["a"].failure == "ended"
    crashed = failure_of(create("crashes", ["a"], config={"fails_at": "a"}))
    assert crashed.members["a"].failure == "command"
    assert "Smith" not in repr(crashed)
    (log,) = consortium.root.glob("a/jobs/crashes-*/log")
    eventually(lambda: "KeyError: 'Smith'" in log.read_text())
    refused = failure_of(create("small", ["a"], **alone)).members["a"]
    assert (refused.failure, refused.refusals[0].partition(":")[0]) == ("", "min_sites")


def test_masked_jobs_without_rounds_outlast_a_late_site_and_another_job(consortium):
    create, sites = consortium.create, list(MEANS)
    summed = create("summed", sites, config={"sums": True}, sums={"n": ()}, rounds=0)
    scored = create("scored", sites, rounds=0)
    other = create("other", ["a", "b"])
    consortium.start("a")
    consortium.start("b")
    other.wait(120)
    consortium.start("c")
    for job in (summed, scored):
        job.wait(120)
        assert job.totals(0).sums["n"] == sum(MEANS.values())
    assert summed.totals().sums["n"] == sum(MEANS.values())


def test_a_program_is_stopped_with_its_job_its_identity_or_its_site(consortium):
    def create(name):
        return consortium.create(name, ["a"], config={"sleep": 600})

    def next_program(old):
        """The one that follows `old`, which must be gone by then."""
        eventually(lambda: set(consortium.programs("a")) - {old})
        (pid,) = consortium.programs("a")
        return pid

    first, second = create("first"), create("second")
    consortium.start("a")
    pid = next_program(None)
    eventually(lambda: second.status().members["a"].queued)
    assert "busy with another job: 'a'" in second.status().detail
    first.delete()
    pid = next_program(pid)

    consortium.coordinator.revoke_token("a")
    eventually(lambda: not consortium.programs("a"))
    consortium.invite("a")
    pid = next_program(pid)

    consortium.runners["a"].kill()
    consortium.runners["a"].wait()
    consortium.start("a")
    next_program(pid)
    consortium.close()
    assert not consortium.programs("a")

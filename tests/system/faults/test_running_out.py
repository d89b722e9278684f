"""The service at its limits of open files, memory and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedscaffold import Client, Coordinator, LimitExceeded, ServiceUnavailable
from fedscaffold_service import machine
from fedscaffold_service.aggregation.clear.intake import Intake
from fedscaffold_service.jobs.capacity import Capacity
from fedscaffold_service.local import service_loop
from fedscaffold_service.rpc import lanes
from testbed.service import SERVE, ServiceProcess
from tests.support.federation import Federation, filled, returning
from tests.support.puppet import Puppet, open_channel
from tests.support.serving import serving

LARGE = filled(0, shape=(1 << 17,))  # 1 MiB


def limited(tmp_path, soft, hard):
    return ServiceProcess(tmp_path / "state", command=("prlimit", f"-n{soft}:{hard}", *SERVE))


def crowd(stack, address, count):
    """Each site has a connection of its own. Gives those that were admitted, and the refusals."""

    def join(number):
        try:
            return stack.enter_context(Client(address, job="job", name=f"site-{number}"))
        except LimitExceeded as refusal:
            return str(refusal)

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(join, range(count)))
    return [r for r in results if isinstance(r, Client)], {r for r in results if isinstance(r, str)}


@pytest.mark.slow
def test_the_soft_limit_on_open_files_is_raised(tmp_path):
    with limited(tmp_path, 64, 2048) as service, ExitStack() as stack:
        stack.enter_context(Coordinator(service.address)).create_job("job", filled(0), manual=True)
        sites, refusals = crowd(stack, service.address, 100)
        assert (len(sites), refusals) == (100, set())
        limits = Path(f"/proc/{service.process.pid}/limits").read_text()
        assert limits.split("Max open files")[1].split()[:2] == ["2048", "2048"]


@pytest.mark.slow
def test_at_the_hard_limit_only_further_sites_are_refused(tmp_path):
    with limited(tmp_path, 128, 128) as service, ExitStack() as stack:
        with Coordinator(service.address) as coordinator:
            coordinator.create_job("job", LARGE, manual=True)
        sites, (refusal,) = crowd(stack, service.address, 140)
        assert "no room for another site within its limit of 128 open files" in refusal
        assert len(sites) > 30

        job = stack.enter_context(Coordinator(service.address, retry_timeout=0)).job("job")
        sites[0].close()
        sites[0] = stack.enter_context(Client(service.address, job="job", name=sites[0].name))
        job.open_round()
        with ThreadPoolExecutor(len(sites)) as pool:
            list(pool.map(lambda site: returning(1)(site.fetch_round()), sites))
        assert len(job.close_round().counted) == len(sites)
        assert (job.weights()["w"] == 1).all()
    assert "Too many open files" not in service.log.read_text()
    assert service.log.read_text().count(refusal) == 1


def test_the_files_of_uploads_take_no_sites_place(tmp_path):
    capacity = Capacity(open_files=512)
    with serving(tmp_path, capacity=capacity) as address, ExitStack() as stack:
        stack.enter_context(Coordinator(address)).create_job("job", filled(0), manual=True)
        for _ in range(capacity.connections):
            stack.enter_context((tmp_path / "blob").open("wb"))
        sites, refusals = crowd(stack, address, 1)
        assert (len(sites), refusals) == (1, set())


def test_lanes_leave_connections_for_members_that_restart(tmp_path, monkeypatch):
    """Of 363 connections, 22 are kept for those."""
    monkeypatch.setattr(machine, "open_sockets", lambda: 1)  # this process has other tests' too
    with serving(tmp_path, capacity=Capacity(open_files=512)) as address, ExitStack() as stack:
        stack.enter_context(Coordinator(address)).create_job("job", filled(0), min_clients=1)
        site = Puppet(stack.enter_context(open_channel(address)), "job", "a").enroll()
        assert next(site.start_fetch(wanted_lanes=99)).header.lanes == 11


def test_the_lanes_offered_to_all_jobs_stay_within_a_quarter_of_the_connections(monkeypatch):
    """That is 90 of 363. A lane shows as a socket only some time after its offer."""
    now, sockets, budget = 0, 60, lanes.Lanes(32, Capacity(open_files=512))
    monkeypatch.setattr(machine, "open_sockets", lambda: sockets)
    monkeypatch.setattr(lanes, "time", SimpleNamespace(monotonic=lambda: now))
    assert [budget.offer(1, 11) for _ in range(4)] == [11, 11, 8, 0]
    now, sockets = 10, 100
    assert budget.offer(1, 11) == 0
    now, sockets = 20, 60
    assert budget.offer(1, 11) == 11


def test_near_the_limit_of_memory_only_newcomers_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory_in_use", lambda: 89 << 20)
    with (
        serving(tmp_path, capacity=Capacity(memory=100 << 20)) as address,
        Coordinator(address) as coordinator,
        closing(Federation(address, coordinator.create_job("job", filled(0), manual=True))) as run,
    ):
        run.join("a")
        monkeypatch.setattr(machine, "memory_in_use", lambda: 91 << 20)
        with pytest.raises(LimitExceeded, match="another site within its limit of 100 MiB"):
            run.join("b")
        with pytest.raises(LimitExceeded, match="another job"):
            coordinator.create_job("other", filled(0))
        assert run.join("a").run_round({"a": returning(1)}).counted == ["a"]


def test_a_call_that_gets_no_memory_is_retried(federate, monkeypatch, caplog):
    finish = Intake.finish

    def fail_once(intake):
        monkeypatch.setattr(Intake, "finish", finish)
        raise MemoryError

    monkeypatch.setattr(Intake, "finish", fail_once)
    assert federate().run_round({"a": returning(1)}).counted == ["a"]
    assert "the service is out of memory; retrying" in caplog.text


def limit_threads(monkeypatch, spare):
    """Lets the service start that many more. The test's own threads may start any number."""
    start, own, started = threading.Thread.start, {threading.current_thread()}, count()

    def start_unless_denied(thread):
        if threading.current_thread() in own:
            own.add(thread)
        elif next(started) >= spare:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_denied)


def test_a_service_that_has_started_needs_no_further_thread(tmp_path, monkeypatch):
    with serving(tmp_path) as address, Coordinator(address, retry_timeout=0) as coordinator:
        # asyncio's own pool starts a thread whenever it has no idle one.
        service_loop().set_default_executor(ThreadPoolExecutor())
        limit_threads(monkeypatch, 0)
        job = coordinator.create_job("job", LARGE, manual=True)
        with closing(Federation(address, job, retry_timeout=0)) as run:
            for value in (1, 2):
                run.run_round(dict.fromkeys("ab", returning(value)))
        assert np.all(job.weights()["w"] == 2)


def test_a_service_that_cannot_have_its_threads_says_what_to_raise(tmp_path, monkeypatch):
    limit_threads(monkeypatch, 10)
    with pytest.raises(ServiceUnavailable, match="raise the limit on processes"), serving(tmp_path):
        pass

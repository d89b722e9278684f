"""The SDK and the service, with a proxy between them that cuts, stalls and drops."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedscaffold import Client, Coordinator
from fedscaffold_service.limits import Limits
from testbed.service import ServiceProcess
from tests.support.proxy import Proxy
from tests.support.puppet import Puppet, open_channel
from tests.support.serving import blobs_in, serving
from tests.support.waiting import eventually
from tests.system.faults.puppet_job import PuppetJob

SERVING = health_pb2.HealthCheckResponse.SERVING
MIB = 1 << 20
X = np.arange(MIB // 2, dtype=np.float64)  # 4 MiB


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def behind_proxy(tmp_path):
    """Starts a job of one site, which reaches the service through the proxy."""
    with ExitStack() as stack:

        def start(x=X, *, name="job", idle_seconds=None, limits=None, **options):
            state_dir = tmp_path / name
            address = stack.enter_context(serving(state_dir, limits=limits or Limits()))
            coordinator = stack.enter_context(Coordinator(address))
            job = coordinator.create_job(name, {"w": x}, min_clients=1, **options)
            proxy = stack.enter_context(Proxy(address, idle_seconds=idle_seconds))
            client = stack.enter_context(Client(proxy.address, job=name, name="a"))
            return SimpleNamespace(
                job=job, proxy=proxy, client=client, address=address, state_dir=state_dir, x=x
            )

        yield start


def submit(round):
    """Adds 1 to the model and 2 to the variate, so a second count would show in both."""
    delta = {"w": np.full_like(round.weights["w"], 2)}
    return round.submit({"w": round.weights["w"] + 1}, variate_delta=delta).status


def assert_counted_once(run):
    eventually(lambda: run.job.status().model == 1)
    np.testing.assert_array_equal(run.job.weights()["w"], run.x + 1)
    assert (run.job.variates()["w"] == 2).all()
    assert (run.job.variates("a")["w"] == 2).all()
    eventually(lambda: len(blobs_in(run.state_dir)) == 4, 120)  # two models, c and c_i


@pytest.mark.slow
@pytest.mark.parametrize("after", [0, MIB // 2, 5 * MIB, 8 * MIB])
@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_site_rides_out_a_cut_in_mid_transfer(behind_proxy, direction, after):
    run = behind_proxy()
    fault = run.proxy.arm("cut", direction, after)
    round = run.client.fetch_round(120)
    np.testing.assert_array_equal(round.weights["w"], X)
    assert submit(round) == "accepted"
    assert fault.struck
    assert_counted_once(run)


def test_an_update_whose_acknowledgement_is_cut_counts_once(behind_proxy, threads):
    run = behind_proxy(np.zeros(3))
    round = run.client.fetch_round(120)
    run.proxy.arm("stall", "down")
    receipt = threads.submit(submit, round)
    eventually(lambda: run.job.status().model == 1)
    run.proxy.cut()
    assert receipt.result(120) == "duplicate"
    assert_counted_once(run)


def test_a_site_rides_out_idle_cuts_while_it_trains_and_while_it_waits(behind_proxy, threads):
    run = behind_proxy(np.zeros(3), idle_seconds=0.3, manual=True)
    waiting = threads.submit(run.client.fetch_round, 120)
    eventually(lambda: run.proxy.idle_cuts >= 2)
    run.job.open_round()
    round, cuts = waiting.result(120), run.proxy.idle_cuts
    eventually(lambda: run.proxy.idle_cuts > cuts)
    assert submit(round) in ("accepted", "duplicate")
    run.job.close_round()
    assert_counted_once(run)


def test_a_watch_that_is_cut_gives_each_round_once(behind_proxy):
    run, seen = behind_proxy(np.zeros(3), rounds=4), []
    with Coordinator(run.proxy.address) as coordinator:
        watch = coordinator.job("job").watch()
        for round in run.client.rounds():
            submit(round)
            seen.append(next(watch).number)
            run.proxy.cut()
        assert [*seen, *watch] == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_stalled_transfer_frees_its_files_and_its_member_goes_absent(
    behind_proxy, threads, direction
):
    limits = Limits(stall_timeout=1, max_lanes=0)  # the fault must strike the site's own connection
    run = behind_proxy(np.zeros(2 * MIB), limits=limits, presence_timeout=1)
    fault = run.proxy.arm("drop", direction, 3 * MIB)
    threads.submit(lambda: submit(run.client.fetch_round()))
    eventually(lambda: fault.struck)
    eventually(lambda: run.job.status().present == 0)
    assert run.job.status().submitted == 0
    run.job.delete()
    eventually(lambda: not blobs_in(run.state_dir))


def test_a_slow_reader_gets_the_model_that_it_began_with(behind_proxy, threads):
    run = behind_proxy(np.arange(4.0 * MIB), keep_models=1)
    fault = run.proxy.arm("stall", "down", MIB)
    reading = threads.submit(run.client.weights)
    eventually(lambda: fault.struck)
    with Client(run.address, job="job", name="a") as direct:
        submit(direct.fetch_round(120))
    eventually(lambda: run.job.status().kept_models == (1,))
    run.proxy.unstall()
    np.testing.assert_array_equal(reading.result(120)["w"], run.x)
    eventually(lambda: len(blobs_in(run.state_dir)) == 3)


@pytest.mark.slow
def test_stuck_sites_hold_up_no_other_site_job_heartbeat_or_health_check(tmp_path):
    """There are more of them than the service has threads or turns, and they never move again."""
    limits = ("--stall-timeout", "3600")
    with ExitStack() as stack:
        service = stack.enter_context(ServiceProcess(tmp_path / "state", *limits))
        coordinator = stack.enter_context(Coordinator(service.address))
        job = coordinator.create_job("stuck", {"w": np.zeros(4 * MIB)}, manual=True)
        channel = stack.enter_context(open_channel(service.address))
        sites = [Puppet(channel, "stuck", f"site-{n}").enroll() for n in range(21)]
        job.open_round()
        idle_memory, y = service.peak_memory(), job.weights()
        stack.callback((released := threading.Event()).set)
        header, chunk, *_ = sites[0].upload(None, y, lr_sum=1)

        def stuck_upload(ticket):
            own = copy.deepcopy(header)
            own.header.member = ticket.member
            own.header.ticket.CopyFrom(ticket)
            yield from (own, chunk)
            released.wait()

        readers = [site.start_fetch() for site in sites[1:]]
        uploads = (stuck_upload(next(reader).header.ticket) for reader in readers)
        calls = [*readers, *map(sites[0].stub.SubmitUpdate.future, uploads)]
        eventually(lambda: len(service.blobs()) > len(readers))

        with open_channel(service.address) as other, PuppetJob(service.address, create={}) as free:
            check = health_pb2_grpc.HealthStub(other).Check
            assert check(health_pb2.HealthCheckRequest(), timeout=60).status == SERVING
            sites[1].connect(other).heartbeat()
            free.train()
            free.wait_for_model(1)
            site = sites[0].connect(other)
            assert site.submit(site.fetch().ticket, y, lr_sum=1) == "accepted"
        assert job.close_round().counted == ["site-0"]
        assert not any(call.done() for call in calls)
        # Whole downloads would take 64 MiB each.
        assert service.peak_memory() - idle_memory < 16 * MIB * len(readers)


@pytest.mark.slow
@pytest.mark.usefixtures("short_soak")  # it has the processor while this test waits
def test_real_keepalives_expose_a_silent_drop_and_keep_an_idle_connection(behind_proxy, threads):
    """Both take the time of the real timers, so they run side by side."""
    dropped = behind_proxy(name="dropped", limits=Limits(max_lanes=0))
    # The site pings every 20 s, and the service only every 30 s.
    idle = behind_proxy(
        name="idle", limits=Limits(max_lanes=0), idle_seconds=25, presence_timeout=600
    )
    fault = dropped.proxy.arm("drop", "up", MIB)
    receipt = threads.submit(lambda: submit(dropped.client.fetch_round()))
    round, training_ends = idle.client.fetch_round(), time.monotonic() + 35
    idle.client._heartbeat.stop()  # so that only pings keep the connection
    assert receipt.result(150) == "accepted"
    assert fault.struck
    time.sleep(max(training_ends - time.monotonic(), 0))
    assert submit(round) == "accepted"
    assert idle.proxy.connections == 1
    assert_counted_once(idle)
    assert_counted_once(dropped)

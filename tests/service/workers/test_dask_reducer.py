import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import distributed
import ml_dtypes
import numpy as np
import pytest

from fedscaffold import Client, Coordinator
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.backends import open_reducer, open_store
from fedscaffold_service.workers import reducer as dask_reducer
from testbed.cluster import DaskScheduler, DaskWorker
from tests.support.federation import submit_anyway
from tests.support.replicas import replica
from tests.support.waiting import eventually

FALLBACK = "closes the round itself"
# Buffers between trainable tensors, so that the two new blobs' parts end at different blocks.
LARGE = {
    "a": np.zeros(1_500_000, np.float32),
    "running": np.zeros(1_400_000, np.float32),
    "b": np.zeros(300_001, ml_dtypes.bfloat16),
    "count": np.zeros(3, np.int64),
    "c": np.zeros(900_000),
}
SMALL = {"a": np.zeros(3), "running": np.zeros(1)}


def train(address, name, weights, *, close=lambda job: job.close_round(), **options):
    """Three rounds and a departure, which between them take every path of a reduction."""
    generator = np.random.default_rng(0)
    with Coordinator(address) as coordinator, ExitStack() as stack:
        job = coordinator.create_job(name, weights, buffers=["running"], manual=True, **options)
        clients = {n: stack.enter_context(Client(address, job=name, name=n)) for n in "xyz"}
        for members in ("xyz", "xy", "yz"):
            job.open_round(list(members))
            for round in (clients[member].fetch_round() for member in members):
                moved = {
                    key: (w + generator.normal(size=w.shape)).astype(w.dtype)
                    for key, w in round.weights.items()
                }
                submit_anyway(round, moved, lr_sum=0.5)
            close(job)
        job.evict("x")
        tensors = [*job.weights().values()]
        tensors += job.variates().values() if "algorithm" not in options else []
        drifts = [part.drift for each in job.history() for part in each.participants.values()]
        return [tensor.tobytes() for tensor in tensors], drifts


@pytest.fixture(scope="module")
def scheduler():
    with DaskScheduler() as running:
        yield running


@pytest.fixture
def address(place, tmp_path, scheduler):
    with replica(place, tmp_path, dask=scheduler.address) as running:
        yield running


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_workers_match_one_machine_to_the_bit_though_one_dies_at_its_task(
    address, scheduler, service, stack, caplog, job_name
):
    victim = stack.enter_context(DaskWorker(scheduler))
    watcher = stack.enter_context(distributed.Client(scheduler.address, set_as_default=False))

    def close_through_a_death(job):
        if victim.process.poll() is not None:
            return job.close_round()
        victim.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            closing = pool.submit(job.close_round)
            eventually(lambda: any(watcher.processing().values()))
            stack.enter_context(DaskWorker(scheduler))
            victim.kill()
            return closing.result()

    on_dask = train(address, job_name, LARGE, close=close_through_a_death, warm_start=True)
    assert on_dask == train(service.address, job_name, LARGE, warm_start=True)
    fedavg = {"name": f"{job_name}-fedavg", "weights": SMALL, "algorithm": "fedavg"}
    assert train(address, **fedavg) == train(service.address, **fedavg)
    rounded = {"name": f"{job_name}-int8", "weights": LARGE, "download_compression": "int8"}
    assert train(address, **rounded) == train(service.address, **rounded)
    assert FALLBACK not in caplog.text


@pytest.mark.slow
def test_results_that_take_longer_to_fetch_than_one_poll_still_come_from_the_workers(
    address, scheduler, service, stack, caplog, job_name, monkeypatch
):
    monkeypatch.setattr(dask_reducer, "timing", SimpleNamespace(POLL=1e-4, FROZEN_AFTER=60))
    stack.enter_context(DaskWorker(scheduler))
    assert train(address, job_name, SMALL) == train(service.address, job_name, SMALL)
    assert FALLBACK not in caplog.text


@pytest.mark.slow
def test_without_workers_the_replica_says_so_and_closes_the_round_itself(
    address, service, set_timing, caplog, job_name, stores
):
    set_timing(FROZEN_AFTER=1, POLL=0.1)
    assert train(address, job_name, SMALL) == train(service.address, job_name, SMALL)
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert any(FALLBACK in text and "no worker" in text for text in warnings)
    assert stores[0].blobs.bucket.unfinished() == []


@pytest.mark.slow
def test_the_death_of_the_scheduler_costs_only_time(
    place, tmp_path, service, stack, caplog, job_name, monkeypatch
):
    monkeypatch.setattr(dask_reducer, "_CONNECT_SECONDS", 2)
    doomed = stack.enter_context(DaskScheduler())
    watcher = stack.enter_context(distributed.Client(doomed.address, set_as_default=False))
    address = stack.enter_context(replica(place, tmp_path, dask=doomed.address))

    def close_through_a_death(job):
        with ThreadPoolExecutor(1) as pool:
            closing = pool.submit(job.close_round)
            if doomed.process.poll() is None:
                eventually(lambda: closing.done() or watcher.who_has())
                watcher.close()
                doomed.kill()
            closing.result()

    on_dask = train(address, job_name, SMALL, close=close_through_a_death)
    assert on_dask == train(service.address, job_name, SMALL)
    assert FALLBACK in caplog.text


@pytest.mark.parametrize("typed", ["scheduler", "http://scheduler:8787", "tcp://scheduler:0"])
def test_a_malformed_address_is_refused_at_the_start(typed):
    with pytest.raises(InvalidRequest, match="--dask"):
        dask_reducer.DaskReducer(typed, None)


def test_dask_is_refused_for_a_state_directory(tmp_path):
    with open_store(tmp_path) as store, pytest.raises(InvalidRequest, match="needs --database"):
        open_reducer(store, "127.0.0.1:8786").__enter__()

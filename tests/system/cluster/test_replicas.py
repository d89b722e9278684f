"""Two replicas, with each party's calls going to the one that the test names."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold import Client, Coordinator, errors
from fedscaffold_service.jobs.transactions import Transactions
from fedscaffold_service.settings import Protection
from fedscaffold_service.tensors.reducer import ExecutorReducer
from tests.support.clock import FakeClock
from tests.support.federation import submit_anyway
from tests.support.replicas import replica
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ZERO = {"w": np.zeros(2)}


@pytest.fixture
def start(place, tmp_path, stack):
    def start(count=2, **settings):
        return [stack.enter_context(replica(place, tmp_path, **settings)) for _ in range(count)]

    return start


def step(round, by):
    return submit_anyway(round, {"w": round.weights["w"] + by}, lr_sum=1.0).status


def present(job):
    return {name for name, member in job.status().members.items() if member.present}


def test_sites_on_different_replicas_wake_each_other_and_one_computes_each_close(
    start, stack, set_timing, monkeypatch
):
    closes, reduce = [], ExecutorReducer.__call__
    monkeypatch.setattr(ExecutorReducer, "__call__", lambda *a: closes.append(1) or reduce(*a))
    set_timing(POLL=3600)
    addresses = start()
    job = stack.enter_context(Coordinator(addresses[0])).create_job("job", ZERO, rounds=5)

    def train(address, by):
        with Client(address, job="job", name=f"site-{by}") as client:
            # Shorter than a long poll, which would otherwise make up for a lost wake-up.
            while round := client.fetch_round(timeout=25):
                step(round, by)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, addresses, [1, 3]))
    assert (job.weights()["w"].tolist(), len(closes)) == ([10, 10], 5)


def test_of_replicas_creating_one_job_at_once_one_does_and_the_other_agrees(start, stack):
    coordinators = [stack.enter_context(Coordinator(address)) for address in start()]
    together = threading.Barrier(2)

    def create(coordinator, name, exist_ok):
        together.wait()
        return coordinator.create_job(name, ZERO, exist_ok=exist_ok).status().created_at

    with ThreadPoolExecutor(2) as pool:
        for name in "abc":
            assert len(set(pool.map(create, coordinators, name * 2, [True] * 2))) == 1
            made = [pool.submit(create, each, name.upper(), False) for each in coordinators]
            assert {type(each.exception()) for each in made} == {type(None), errors.JobExists}


def test_a_name_that_one_replica_has_reused_means_the_new_job_on_the_other(start, stack):
    one, other = (stack.enter_context(Coordinator(address)) for address in start())
    for value in range(4):
        job = one.create_job("job", {"w": np.full(1, float(value))})
        seen = other.job("job")
        assert seen.weights()["w"] == value
        job.delete()
        with pytest.raises(errors.JobNotFound):
            seen.status()
    assert other.jobs() == []


def test_a_token_revoked_on_one_replica_ends_a_call_that_waits_on_the_other(
    start, stack, monkeypatch
):
    found_no_work, until = threading.Event(), Transactions.until

    def observed(transactions, operation, **options):
        def attempt(state, now):
            if (answer := operation(state, now)) is None and options.get("member") == "a":
                found_no_work.set()
            return answer

        return until(transactions, attempt, **options)

    monkeypatch.setattr(Transactions, "until", observed)
    one, other = start(protection=Protection(admin_token=(admin := secrets.token_urlsafe())))
    job = stack.enter_context(Coordinator(one, token=admin)).create_job("job", ZERO)
    client = stack.enter_context(Client(other, job="job", name="a", token=job.issue_token("a")))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.fetch_round, 25)
        assert found_no_work.wait(20)
        job.revoke_token("a")
        assert isinstance(waiting.exception(), errors.Unauthenticated)


def test_presence_is_shared_and_a_replica_that_starts_renews_nobody(start, stack):
    one, other = start(clock=(clock := FakeClock()))
    job = stack.enter_context(Coordinator(one)).create_job("job", ZERO, min_clients=3)
    Client(one, job="job", name="silent").close()
    heard = stack.enter_context(Client(other, job="job", name="heard"))
    clock.now += 50
    heard.weights()
    (late,) = start(1, clock=clock)
    assert present(stack.enter_context(Coordinator(late)).job("job")) == {"silent", "heard"}
    clock.now += 50
    assert present(job) == {"heard"}


def test_time_in_which_no_replica_listened_counts_against_nobody(start, stack, place, tmp_path):
    clock = FakeClock()
    with replica(place, tmp_path, clock) as address, Coordinator(address) as coordinator:
        coordinator.create_job("job", ZERO)
        Client(address, job="job", name="a").close()
    clock.now += 1000
    for address in start(clock=clock):
        assert present(job := stack.enter_context(Coordinator(address)).job("job")) == {"a"}
    clock.now += 100
    assert present(job) == set()


def test_a_replica_that_no_call_reaches_takes_over_a_round_timeout(
    start, stack, place, postgres, tmp_path
):
    (idle,) = start(1)
    with replica(place, tmp_path) as address, Coordinator(address) as coordinator:
        job = coordinator.create_job("job", ZERO, quorum=1, presence_timeout=3600)
        Client(address, job="job", name="late").close()
        with Client(address, job="job", name="prompt") as client:
            step(client.fetch_round(), 2)
        job.configure(round_timeout=3)
    eventually(lambda: postgres.execute("SELECT 1 FROM history", database=place.name))
    job = stack.enter_context(Coordinator(idle)).job("job")
    assert (job.history()[0].counted, job.weights(1)["w"].tolist()) == (["prompt"], [2, 2])

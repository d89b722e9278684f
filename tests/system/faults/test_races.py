"""What happens while a close is computing, or an upload is on its way."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold_service.tensors.reduction import Reduction
from tests.support.clock import FakeClock
from tests.support.puppet import receipt_of, refused
from tests.support.serving import blobs_in, serving
from tests.support.waiting import eventually
from tests.system.faults.puppet_job import BLOBS_BETWEEN_ROUNDS, PuppetJob


class Closes:
    """Holds each close's arithmetic, from `hold` until `release`."""

    def __init__(self, monkeypatch):
        self._may_run, self.started = threading.Event(), threading.Event()
        self._may_run.set()
        real = Reduction.reduce

        def reduce(reduction, number):
            self.started.set()
            assert self._may_run.wait(60)
            return real(reduction, number)

        monkeypatch.setattr(Reduction, "reduce", reduce)

    def hold_after(self, action):
        self._may_run.clear()
        self.started.clear()
        action()
        assert self.started.wait(60)

    def release(self):
        self._may_run.set()


class HalfSent:
    """An upload that has written a blob, and lacks only its closing message."""

    def __init__(self, site, messages, state_dir):
        before, self._closing, self._queue = blobs_in(state_dir), messages[-1], queue.SimpleQueue()
        self.call = site.stub.SubmitUpdate.future(iter(self._queue.get, None), timeout=60)
        for message in messages[:-1]:
            self._queue.put(message)
        eventually(lambda: set(blobs_in(state_dir)) - set(before))

    def finish(self):
        self._queue.put(self._closing)
        self._queue.put(None)
        return receipt_of(self.call.result())


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def puppets(state_dir, clock):
    with serving(state_dir, clock) as address, PuppetJob(address) as running:
        running.job.configure(quorum=2)
        yield running


@pytest.fixture
def closes(puppets, monkeypatch):
    held = Closes(monkeypatch)
    yield held
    held.release()


def test_a_member_evicted_during_the_close_is_in_neither_x_nor_c(puppets, closes):
    job, x = puppets.job, puppets.job.weights()["w"]
    closes.hold_after(lambda: puppets.train("bc"))
    job.evict("a")
    closes.release()
    puppets.wait_for_model(2)
    assert job.history()[-1].counted == ["b", "c"]
    np.testing.assert_allclose(job.weights()["mean"], x[:3] + (ord("b") + ord("c")) / 100, 1e-6)
    puppets.assert_invariant("bc")


def test_a_member_that_joins_during_the_close_is_in_c(puppets, closes):
    closes.hold_after(lambda: puppets.train("bc"))
    puppets.job.enroll("d")
    closes.release()
    puppets.wait_for_model(2)
    puppets.assert_invariant("abcd")


def test_a_second_departure_during_the_recomputation_leaves_c_too(puppets, closes):
    puppets.job.finish()
    closes.hold_after(lambda: puppets.job.evict("a"))
    puppets.job.evict("b")
    closes.release()
    puppets.assert_invariant("c")


def test_an_update_during_the_close_is_stale(mid_round, puppets, closes, clock):
    puppets.job.configure(round_timeout=10)
    clock.now += 20
    closes.hold_after(lambda: puppets.sites["b"].send(mid_round.uploads["b"]))
    assert puppets.sites["c"].send(mid_round.uploads["c"]) == "stale"
    closes.release()
    puppets.wait_for_model(2)
    assert puppets.job.history()[-1].counted == ["a", "b"]
    puppets.assert_invariant()


def test_a_member_that_returned_during_a_close_that_fell_through_is_invited(puppets, closes, clock):
    clock.now += 100
    closes.hold_after(lambda: puppets.train("b"))
    puppets.sites["c"].heartbeat()
    puppets.job.evict("b")
    closes.release()
    assert puppets.sites["c"].fetch().task == "train", puppets.job.status().detail


def test_a_job_deleted_during_a_close_leaves_no_file(puppets, closes, state_dir):
    closes.hold_after(lambda: puppets.train("bc"))
    puppets.job.delete()
    closes.release()
    eventually(lambda: not blobs_in(state_dir))


def test_of_two_uploads_under_way_the_first_to_end_stands(mid_round, puppets, state_dir):
    site, other = puppets.sites["b"], puppets.prepare("b")
    other[1].chunk = bytes(len(other[1].chunk))
    overtaken = HalfSent(site, other, state_dir)
    assert site.send(mid_round.uploads["b"]) == "accepted"
    assert overtaken.finish() == "duplicate"
    puppets.finish_round_two(mid_round)
    eventually(lambda: len(blobs_in(state_dir)) == BLOBS_BETWEEN_ROUNDS)


def test_many_copies_at_once_count_once(mid_round, puppets):
    with ThreadPoolExecutor(8) as threads:
        receipts = threads.map(puppets.sites["b"].send, [mid_round.uploads["b"]] * 8)
    assert sorted(receipts) == ["accepted"] + ["duplicate"] * 7
    puppets.finish_round_two(mid_round)


def test_an_upload_that_outlasts_its_enrollment_is_stale(mid_round, puppets, state_dir):
    puppets.job.configure(quorum=None)
    site = puppets.sites["b"]
    outlasting = HalfSent(site, mid_round.uploads["b"], state_dir)
    site.leave()
    site.enroll()
    assert outlasting.finish() == "stale"
    puppets.train("bc")
    puppets.wait_for_model(2)
    puppets.assert_invariant()
    assert site.send(mid_round.uploads["b"]) == "stale", "it was the new ticket that counted"


def test_a_ticket_for_an_enrollment_to_come_is_refused_after_the_close_too(puppets):
    forged = puppets.prepare("b")
    forged[0].header.ticket.enrolment += 1
    puppets.train("bc")
    puppets.wait_for_model(2)
    with refused("InvalidUpdate", "no such ticket"):
        puppets.sites["b"].send(forged)


def test_a_site_that_dies_in_mid_upload_counts_for_nothing_and_leaves_no_file(
    mid_round, puppets, state_dir
):
    before = blobs_in(state_dir)
    HalfSent(puppets.sites["b"], mid_round.uploads["b"], state_dir).call.cancel()
    eventually(lambda: blobs_in(state_dir) == before)
    assert puppets.job.status().submitted == 1
    puppets.finish_round_two(mid_round)

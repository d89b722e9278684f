import asyncio
import math
from itertools import count
from time import sleep

import numpy as np
import pytest

from fedscaffold import Client, Coordinator
from fedscaffold._contract.address import Address
from fedscaffold_service.jobs.pauses import PauseDetector, PauseMeter
from fedscaffold_service.local import service_loop
from fedscaffold_service.rpc.server import running_service
from fedscaffold_service.settings import Settings
from tests.support.clock import FakeClock


class Timeline:
    def __init__(self):
        self.clock, self.pause_detector, self.told = FakeClock(), PauseDetector(), []
        self.clock.now = 0.0
        self.pause_detector.clock = self.clock
        self.pause_detector.tick()
        self.job, self.other = (
            PauseMeter(self.pause_detector, lambda n=n: self.told.append(n)) for n in "ab"
        )

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.clock.now += 0.1
            self.pause_detector.tick()


@pytest.fixture
def time():
    return Timeline()


def test_ordinary_waits_are_no_pause(time):
    for _ in range(100):
        with time.job.waiting_for_store():
            time.run(0.2)
    assert (time.job.take(), time.told) == (0, [])


@pytest.mark.parametrize("tick_comes_first", [False, True])
def test_a_stopped_process_owes_every_job_the_time_once(time, tick_comes_first):
    time.clock.now += 6.1
    if tick_comes_first:
        time.pause_detector.tick()
    assert time.job.take() == pytest.approx(6)
    time.pause_detector.tick()
    time.run(1)
    assert (time.job.take(), time.other.take()) == (0, pytest.approx(6))


def test_waits_that_overlap_count_once_and_only_for_their_job(time):
    with time.job.waiting_for_store():
        time.run(1)
        assert time.job.take() == pytest.approx(1)
        with time.job.waiting_for_store():
            time.run(2)
    time.run(5)
    assert (time.job.take(), time.other.take(), set(time.told)) == (pytest.approx(2), 0, {"a"})


def test_only_one_long_pause_renews_the_clocks_and_many_short_ones_do_not(time):
    for _ in range(30):
        time.clock.now += 1.1
        time.pause_detector.tick()
    assert time.job.take() == pytest.approx(30)
    time.clock.now += 11
    assert time.job.take() == math.inf


def test_a_call_that_waits_lets_the_detector_catch_up_after_a_pause(tmp_path):
    """Until the next tick, each look extends the round's clock, and so wakes its own caller."""
    looks = count()

    def never_answers(state, now):
        assert next(looks) < 100

    async def main():
        settings = Settings(listen=Address("127.0.0.1", 0), state_dir=tmp_path)
        async with running_service(settings) as service:
            await asyncio.to_thread(open_a_round, str(service.address))
            job = await service.registry.find("job", "")
            sleep(0.5)
            assert await job.transactions.until(never_answers, seconds=0.01) is None

    def open_a_round(address):
        with Coordinator(address) as coordinator:
            coordinator.create_job("job", {"w": np.zeros(1)}, min_clients=1)
            Client(address, job="job", name="a").close()

    asyncio.run_coroutine_threadsafe(main(), service_loop()).result()

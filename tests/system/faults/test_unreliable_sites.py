"""Unequal sites start late, fail, restart and stand still, in a job with `sites` and `rounds` only.

Minutes pass on the service's clock in an instant, so a site that makes no call sends no heartbeat.
"""

import random
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from fedscaffold import Client, Coordinator
from tests.support.clock import FakeClock
from tests.support.serving import serving
from tests.support.waiting import eventually

ROUNDS, STEPS, RATE = 20, 5, 0.2
SIZES = [12, 30, 80, 215, 600]
MISHAPS = ["fails", "raises", "is killed", "is killed after its update", "is paused"]
LONGEST_OUTAGE = 200
"""Seconds. The default `presence_timeout` is 60."""


class Site:
    """Fits least squares to rows whose true coefficients are its own."""

    def __init__(self, name, rows, chance, clock, join):
        self.name, self.chance, self.clock, self.join = name, chance, clock, join
        data = np.random.default_rng(chance.getrandbits(32))
        self.x = data.normal(size=(rows, 2)) * data.uniform(0.9, 1.3, 2)
        self.y = self.x @ data.normal(0, 5, 2) + data.normal(size=rows)
        count = {"examples": rows}
        self.at_enrollment, self.with_updates = chance.choice([(count, {}), ({}, count)])
        self.back_at = clock() + chance.choice([0, 8, LONGEST_OUTAGE])
        self.client = self.round = self.answered = None

    def gradient(self, w):
        return self.x.T @ (self.x @ w - self.y) / len(self.y)

    def work(self):
        """Whether it had a round to work on."""
        if self.clock() < self.back_at:
            return False
        self.client = self.client or self.join(self.name, **self.at_enrollment)
        with suppress(TimeoutError):
            self.round = self.round or self.client.fetch_round(timeout=0)
        if self.round is None:
            return False
        if self.chance.random() < 0.15:
            self._suffer(self.chance.choice(MISHAPS))
        else:
            self._train()
        return True

    def _train(self):
        round, self.round = self.round, None
        w = round.weights["w"]
        for _ in range(STEPS):
            w -= RATE * (self.gradient(w) + round.correction["w"])
        round.submit({"w": w}, lr_sum=STEPS * RATE, **self.with_updates)
        self.answered = round.number

    def _suffer(self, mishap):
        self.back_at = self.clock() + self.chance.choice([15, 100, LONGEST_OUTAGE])
        if mishap == "is paused":
            self.back_at += 60
            return
        if mishap == "fails":
            self.round.fail("out of memory")
            self.round = None
            return
        if mishap == "is killed after its update":
            self._train()
        if mishap == "raises":
            with suppress(MemoryError), self.client:
                raise MemoryError
        self.client.close()
        self.client = self.round = None


def undisturbed(sites):
    """The paper's Algorithm 1, with every site in every round."""
    shares = np.array([len(site.y) for site in sites]) / sum(len(site.y) for site in sites)
    x, c_i = np.zeros(2), np.zeros((len(sites), 2))
    for _ in range(ROUNDS):
        y, c = np.tile(x, (len(sites), 1)), shares @ c_i
        for _ in range(STEPS):
            y -= RATE * (np.array([*map(Site.gradient, sites, y)]) - c_i + c)
        x, c_i = shares @ y, c_i - c + (x - y) / (STEPS * RATE)
    return x


class Consortium:
    def __init__(self, stack, state_dir, seed):
        self.chance, self.clock = random.Random(seed), FakeClock()
        address = stack.enter_context(serving(state_dir, self.clock))

        def join(name, **options):
            return stack.enter_context(Client(address, job="job", name=name, **options))

        self.sites = [
            Site(f"site of {rows}", rows, self.chance, self.clock, join)
            for rows in self.chance.sample(SIZES, self.chance.randint(2, 4))
        ]
        self.job = stack.enter_context(Coordinator(address)).create_job(
            "job", {"w": np.zeros(2)}, sites=[site.name for site in self.sites], rounds=ROUNDS
        )

    def run(self, until):
        """Checks the status after each site's turn, and returns the one that ends the run."""
        for _ in range(1000):
            worked = []
            for site in self.chance.sample(self.sites, len(self.sites)):
                worked.append(site.work())
                status = eventually(self._status_at_rest)
                if status.state == "finished":
                    return status
                self._check_names_whom_it_awaits(status)
                if until(status):
                    return status
            self.clock.now += 1 if any(worked) else 45
        pytest.fail(f"it is stuck: {status.detail}")

    def assert_at_the_pooled_optimum(self):
        x, y = (np.concatenate([getattr(site, part) for site in self.sites]) for part in "xy")
        w = self.job.weights()["w"]
        np.testing.assert_allclose(w, np.linalg.lstsq(x, y)[0], atol=1e-4)
        np.testing.assert_allclose(w, undisturbed(self.sites), atol=1e-10, rtol=0)

    def _status_at_rest(self):
        status = self.job.status()
        return not status.detail.startswith(("closing", "recomputing")) and status

    def _check_names_whom_it_awaits(self, status):
        missing_sums = {site.name for site in self.sites if site.answered != status.model + 1}
        assert status.waiting_for, status.detail
        assert set(status.waiting_for) <= missing_sums, status.detail
        assert all(name in status.detail for name in status.waiting_for)


@pytest.fixture
def consortium(tmp_path, seed):
    with ExitStack() as stack:
        yield Consortium(stack, tmp_path, seed)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_the_job_finishes_at_the_pooled_optimum(consortium):
    consortium.run(until=lambda status: False)
    consortium.assert_at_the_pooled_optimum()


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "model"), [(10, 0), (11, ROUNDS - 1)])
def test_the_job_waits_by_name_for_a_site_that_is_away_for_long(consortium, model):
    away, clock = consortium.sites[0], consortium.clock
    if model:
        consortium.run(until=lambda status: status.model == model)
    away.back_at = clock() + 5 * LONGEST_OUTAGE
    status = consortium.run(until=lambda status: clock() > away.back_at - 50)
    assert (status.model, status.waiting_for) == (model, (away.name,))
    assert not status.members[away.name].present
    consortium.run(until=lambda status: False)
    consortium.assert_at_the_pooled_optimum()

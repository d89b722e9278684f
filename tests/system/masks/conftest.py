import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from fedscaffold import Client, JobNotFound
from tests.support.waiting import eventually
from tests.system.masks.middle import Middle
from tests.system.masks.reference import SIZE


class Sites(dict):
    """A masked job's clients by name, each with a folder of its own."""

    def __init__(self, address, job, folder):
        self.address, self.job, self.folder, self._all = address, job, folder, []

    def join(self, *names, **options):
        """A name that has a client already gets a new one, as after a crash."""
        for name in names:
            given = {"state_dir": self.folder / name, "retry_timeout": 30} | options
            self[name] = Client(self.address, job=self.job.name, name=name, **given)
            self._all.append(self[name])
        return self

    def __missing__(self, name):
        return self.join(name)[name]

    def fetch(self, name):
        return self[name].fetch_round(timeout=60)

    def each(self, work, names):
        """Runs `work(client)` at those sites at once."""
        clients = [self[name] for name in names]
        with ThreadPoolExecutor(len(clients)) as pool:
            try:
                return list(pool.map(work, clients, timeout=150))
            except BaseException:
                self.crash()
                raise

    def train(self, quadratics):
        self.each(lambda c: [quadratics[c.name].answer(r) for r in c.rounds()], quadratics)

    def await_model(self, number):
        eventually(lambda: self.job.status().model >= number)

    def crash(self):
        for client in self._all:
            client.__exit__(SystemExit, SystemExit(), None)


@pytest.fixture
def middle(service):
    with Middle(service.address) as running:
        yield running


@pytest.fixture
def masked(service, coordinator, tmp_path):
    """Makes the `Sites` of a new job, or of one that `create` makes."""
    made = []

    def make(weights=None, sites="abc", *, through=None, create=None, **options):
        name = f"job-{uuid.uuid4().hex[:8]}"
        options = {"secure_aggregation": True, "sites": list(sites)} | options
        if create is None:
            job = coordinator.create_job(name, weights or {"w": np.zeros(SIZE)}, **options)
        else:
            job = create(coordinator, name, **options)
        made.append(Sites((through or service).address, job, tmp_path))
        return made[-1]

    yield make
    for each in made:
        with suppress(JobNotFound):
            each.job.delete()
        each.crash()

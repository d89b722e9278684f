from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedscaffold import Coordinator
from testbed.cluster import DaskScheduler, DaskWorker
from tests.support.replicas import replica_process
from tests.system.masks.conftest import Sites
from tests.system.masks.reference import SIZE, assert_agrees, quadratics
from tests.system.masks.test_survival import whole_part

pytestmark = pytest.mark.slow


def test_a_masked_job_spans_replicas_and_dask_and_outlasts_a_replica(place, tmp_path):
    problem = quadratics("abc", gives_variate="b")
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        scheduler = stack.enter_context(DaskScheduler())
        stack.enter_context(DaskWorker(scheduler))
        lasting, doomed = (
            stack.enter_context(
                replica_process(place, tmp_path / name, "--dask", scheduler.address)
            )
            for name in ("lasting", "doomed")
        )
        job = stack.enter_context(Coordinator(lasting.address)).create_job(
            "j",
            {"w": np.zeros(SIZE)},
            sites=list("abc"),
            rounds=5,
            sums={"b": SIZE},
            secure_aggregation=True,
        )
        sites = Sites(lasting.address, job, tmp_path).join("a")
        stack.callback(sites.crash)
        sites.address = [doomed.address, lasting.address]
        training = pool.submit(sites.each, lambda client: whole_part(client, problem), "abc")
        sites.await_model(2)
        doomed.kill()
        training.result()
        assert_agrees(problem, job)
        assert_allclose(job.totals().sums["b"], sum(site.b for site in problem.values()))
        assert_allclose(job.totals(5).sums["a"], sum(site.a for site in problem.values()))
        assert "Dask" not in lasting.log.read_text() + doomed.log.read_text()

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold import Client
from fedscaffold.sklearn import create_job, train


@pytest.fixture
def study(service, coordinator, job_name):
    """Runs one site for each part of the rows, which are cut at `cuts`. Each tests on its own.

    `policy` is every site's, or a list with that of each.
    """

    def run(estimator, X, y, cuts=(20, 90), given=lambda X: X, policy=None, **options):
        options = {"features": list(X.columns), "min_clients": len(cuts) + 1} | options
        job = create_job(coordinator, job_name, estimator, **options)

        def site(number, rows):
            name, rules = f"site {number}", policy[number] if isinstance(policy, list) else policy
            with Client(service.address, job=job_name, name=name, policy=rules) as client:
                own = given(X.iloc[rows]), np.asarray(y)[rows]
                return train(client, *own, test=own)

        parts = np.split(np.arange(len(X)), cuts)
        with ThreadPoolExecutor(len(parts)) as pool:
            run.pipelines = list(pool.map(site, range(len(parts)), parts))
        return job

    return run

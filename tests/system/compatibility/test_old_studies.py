"""Studies that were stored with their moments in the totals still give the pooled model."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedscaffold.torch
from fedscaffold import Client, PolicyRefusal, WrongState
from fedscaffold.sklearn import fitted
from fedscaffold_service import LocalService
from tests.system.compatibility.old_defaults import unpack
from tests.system.compatibility.old_studies import X, Y, run_sites

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LocalService(unpack("studies.tar.xz", tmp_path_factory.mktemp("stored"))) as running:
        yield running


def assert_is_pooled(pipeline, kind):
    encoded = np.column_stack([X.age, X.ward == "day", X.ward == "icu"])
    pooled = make_pipeline(StandardScaler(), kind(solver="newton-cholesky", tol=1e-13))
    np.testing.assert_allclose(pipeline[-1].coef_, pooled.fit(encoded, Y)[-1].coef_, atol=1e-7)
    np.testing.assert_allclose(pipeline.predict(X), pooled.predict(encoded), atol=1e-7)


def test_a_finished_study_gives_its_pipeline(coordinator):
    assert_is_pooled(fitted(coordinator.job("finished")), PoissonRegressor)


def test_a_study_with_an_open_round_goes_on_to_the_pooled_model(service, coordinator):
    job = coordinator.job("open")
    assert (job.status().round, job.status().submitted) == (3, 1)
    for pipeline in *run_sites(service.address, "open", dict.fromkeys("abc")), fitted(job):
        assert_is_pooled(pipeline, LogisticRegression)


def test_a_study_that_ended_without_a_site_says_so(coordinator):
    with pytest.warns(UserWarning, match="other rows than the 90 of 'a', 'b', 'c'"):
        fitted(coordinator.job("lost a site"))


def test_a_study_with_a_rare_category_goes_no_further(service, coordinator):
    with pytest.raises(PolicyRefusal, match="merge 'single'"):
        run_sites(service.address, "rare", {"b": None})
    with pytest.raises(PolicyRefusal, match="waits for 'b'"):
        fitted(coordinator.job("rare"))


@pytest.mark.parametrize("job", ["waiting", "open"])
def test_no_new_site_gives_moments_that_no_count_has_cleared(service, job):
    with pytest.raises(WrongState, match="have the study created anew"):
        run_sites(service.address, job, {"d": None})


def test_an_unfinished_refit_says_how_to_redo_it(service):
    with (
        Client(service.address, job="refit", name="a") as client,
        pytest.raises(WrongState, match="give that to create_refit_job"),
    ):
        fedscaffold.torch.refit(client, torch.nn.Linear(1, 2), [])

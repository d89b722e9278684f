import pytest

from fedscaffold import Evaluation
from fedscaffold_service.rules.metrics import ModelResults, means_that_fit


@pytest.mark.parametrize(
    ("examples", "mean"), [((1, 3), 5), ((None, 3), 6), ((0, 0), 6), ((0, 3), 4)]
)
def test_a_mean_goes_by_examples_if_every_site_gave_them(examples, mean):
    assert means_that_fit(zip(examples, [{"m": 8}, {"m": 4}], strict=True)) == {"m": mean}


def test_a_metric_is_averaged_over_the_sites_that_gave_it():
    assert means_that_fit([(1, {"a": 1, "b": 2}), (1, {"a": 3})]) == {"a": 2, "b": 2}


def test_of_too_many_metrics_the_most_widely_shared_are_kept():
    means = means_that_fit((1, {f"{n:0240}": 0, "shared": 1}) for n in range(2100))
    assert (len(means), means["shared"]) == (512 * 1024 // (240 + 16), 1)


def test_what_the_coordinator_recorded_outranks_the_sites_mean():
    sites = {
        "a": Evaluation(loss=8, examples=1, metrics={"auc": 0}),
        "b": Evaluation(loss=4, examples=3, metrics={"auc": 0}),
    }
    results = ModelResults(0, sites, {"auc": 1})
    assert results.means(weighted=True) == {"loss": 5, "auc": 1}
    assert results.means(weighted=False) == {"loss": 6, "auc": 1}

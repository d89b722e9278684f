import numpy as np
import pytest

from fedscaffold_service.report.metrics import shortfalls


@pytest.mark.parametrize(
    ("metric", "keep_best", "values", "flagged"),
    [
        ("auc", None, [0.9, 0.85, 0.7], [0.7]),
        ("auc", None, [0.9, 0.85, 0.8], []),
        ("val/roc_auc", None, [0.56, 0.55], [0.56, 0.55]),
        *(
            (name, None, [0.63, 0.62, 0.55], [0.55])
            for name in ("auc", "AUC", "val_auc", "test/AUC", "ROC-AUC", "BinaryAUROC", "valAUC")
        ),
        *((name, None, [0.4, 0.4, 0.2], [0.2]) for name in ("pr_auc", "AUC-PR", "aucpr", "AUPRC")),
        *(
            (name, None, [0.9, 0.5], [0.5])
            for name in ("MulticlassAccuracy", "BinaryF1Score", "IoU", "mIoU", "DiceScore")
        ),
        ("MeanSquaredError", None, [0.3, 0.5, 1.1], [1.1]),
        ("accuracy", None, [0.9, 0.5], [0.5]),
        ("Top1_Acc", None, [91, 90, 86, 70], [70]),
        ("loss", None, [0.3, 0.5, 1.1], [1.1]),
        ("loss", None, [-3, -2, -1], []),
        ("loss", None, [1e308, 1.7e308], []),
        ("auc_std", None, [0.02, 0.03], []),
        ("batches", None, [1, 100, 100], []),
        ("kappa", ("kappa", "max"), [0.1, 0.8, 0.8], [0.1]),
        ("regret", ("regret", "min"), [1, 1, 5], [5]),
    ],
)
def test_a_site_falls_short_in_the_direction_that_is_worse(metric, keep_best, values, flagged):
    assert short(5, {metric: values}, keep_best, is_final=True) == flagged


def short(model, results, keep_best=None, *, is_final=False, rows=500):
    by_site = {metric: dict(enumerate(values)) for metric, values in results.items()}
    found = shortfalls(model, by_site, dict.fromkeys(range(9), rows), keep_best, is_final=is_final)
    return [each.value for site in found.values() for each in site]


def test_nobody_is_blamed_for_a_model_that_has_not_learnt_yet():
    assert short(0, {"auc": [0.7, 0.5, 0.3]}) == []
    assert short(1, {"auc": [0.61, 0.6, 0.55]}) == []
    assert short(0, {"auc": [0.9, 0.9, 0.5]}, is_final=True) == [0.5]  # a job that only scores


def test_an_error_counts_once_the_model_has_had_time_to_serve_each_site():
    losses = {"loss": [1.93, 4.87]}  # the quick start's after round 1, which end at 3 and 3.5
    assert short(1, losses) == short(4, losses, ("loss", "min")) == []
    assert short(5, losses) == short(1, losses, is_final=True) == [4.87]


@pytest.mark.parametrize("whole", [1, 100])
def test_chance_alone_seldom_points_out_a_site_with_few_rows(whole):
    studies = np.random.default_rng(0).binomial(40, 0.8, (500, 5)) / 40 * whole
    assert np.mean([bool(short(5, {"accuracy": each}, rows=40)) for each in studies]) < 0.03
    assert short(5, {"accuracy": [0.8 * whole, 0.55 * whole]}, rows=40) == [0.55 * whole]
    assert short(5, {"dice": [0.85 * whole, 0.5 * whole]}, rows=5) == [0.5 * whole]


def test_a_loss_counts_only_where_there_is_no_score():
    assert short(5, {"loss": [0.1, 0.1, 0.9], "auc": [0.9, 0.9, 0.9]}) == []

"""`Evaluation.from_scores`, against scikit-learn on the joined rows."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score

from fedscaffold import Evaluation, InvalidRequest
from fedscaffold._contract.scores import without_scores


def pooled_metrics(summed):
    return without_scores(summed)[1]


def totals(labels, scores, cuts, **options):
    parts = zip(np.split(labels, cuts), np.split(scores, cuts), strict=True)
    sums = [Evaluation.from_scores(*part, **options).sums for part in parts]
    return {name: sum(each[name] for each in sums) for name in sums[0]}


@pytest.mark.parametrize(
    ("share", "as_scores", "logits"),
    [
        (0.5, expit, False),
        (0.002, lambda z: expit(z - 14), False),
        (0.002, lambda z: 1e-30 * expit(z / 10), False),
        (0.002, lambda z: expit(z / 100 - 7).astype(np.float32), False),
        (0.5, lambda z: 0.5 + z / 1e4, False),
        (0.5, lambda z: expit(z + 20), False),
        (0.5, lambda z: (z > 0).astype(float), False),
        (0.5, lambda z: 500 * z, True),
    ],
)
def test_the_pooled_auc_is_that_of_the_joined_rows(share, as_scores, logits):
    rng = np.random.default_rng(0)
    labels = rng.random(10_000) < share
    labels[:500] = False  # the first site has one class only
    scores = as_scores(rng.normal(labels + np.linspace(-1, 1, len(labels))))
    pooled = pooled_metrics(totals(labels, scores, [500, 520, 4000], logits=logits))
    assert pooled["pooled_auc"] == pytest.approx(roc_auc_score(labels, scores), abs=0.002)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("logits", [False, True])
def test_scores_for_every_class_give_scikit_learns_metrics(classes, logits):
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(classes, size=600))
    outputs = rng.normal(np.eye(classes)[labels]) * 3
    chances = softmax(outputs, axis=1)
    auc = roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    scores = outputs if logits else chances
    own = Evaluation.from_scores(labels, scores, logits=logits, metrics={"f1": 1})
    assert (own.loss, own.examples) == (pytest.approx(log_loss(labels, chances)), 600)
    accuracy = np.mean(outputs.argmax(1) == labels)
    assert own.metrics == pytest.approx({"auc": auc, "accuracy": accuracy, "f1": 1})
    summed = totals(labels, scores, [50, 300], logits=logits)
    assert pooled_metrics(summed)["pooled_auc"] == pytest.approx(auc, abs=1e-4)
    assert np.array_equal(summed["confusion"], confusion_matrix(labels, outputs.argmax(1)))


def test_a_site_with_one_class_has_no_auc_of_its_own():
    assert Evaluation.from_scores([1, 1], [0.2, 1.0]).metrics == {"accuracy": 0.5}


def test_a_frameworks_tensors_are_taken_as_they_are():
    import torch

    scores = torch.tensor([[-1.0], [2.0], [1.0]], dtype=torch.bfloat16, requires_grad=True)
    result = Evaluation.from_scores(torch.tensor([False, True, False]), scores, logits=True)
    assert result.metrics == {"accuracy": 2 / 3, "auc": 1}


def test_scores_too_close_for_the_bins_get_a_warning(caplog):
    Evaluation.from_scores([0, 1], [0.3, 0.301])
    assert not caplog.text
    Evaluation.from_scores([0, 1], [0.3, 0.3 + 1e-12])
    assert "takes some as ties" in caplog.text


@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_logits_may_rule_out_a_class_that_a_site_lacks(classes):
    outputs = np.random.default_rng(0).normal(size=(30, classes))
    outputs[:, -1], labels = -np.inf, np.arange(30) % (classes - 1)
    own = Evaluation.from_scores(labels, outputs, logits=True)
    chances = softmax(outputs, axis=1)
    assert own.loss == pytest.approx(-np.log(chances[np.arange(30), labels]).mean())
    assert own.metrics["accuracy"] == np.mean(chances.argmax(1) == labels)
    assert own.sums["confusion"].sum() == 30


@pytest.mark.parametrize("row", [[np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]])
def test_scores_that_are_not_finite_give_no_loss_and_no_sums(row):
    result = Evaluation.from_scores([0, 1], [row, [0, 1]], logits=True)
    assert np.isnan(result.loss)
    assert not result.sums


@pytest.mark.parametrize(
    ("labels", "scores", "message"),
    [
        ([0, 1], [-2, 3], "logits=True"),
        ([0, 1], [[0.97] * 4] * 2, "must add up to 1"),
        ([0, 1], [[0.9, 0.8], [0.1, 0.9]], "must add up to 1"),
        ([-1, 1], [0.1, 0.2], "from 0 to 1"),
        (["no", "yes"], [0.1, 0.2], "labels must be an array of numbers"),
        ([0, 1, 1], [0.1, 0.2], "scores for 2 rows"),
    ],
)
def test_labels_and_scores_that_could_mislead_are_refused(labels, scores, message):
    with pytest.raises(InvalidRequest, match=message):
        Evaluation.from_scores(labels, scores)


@pytest.mark.parametrize("rows", [19, 20, 59, 119, 5000])
@pytest.mark.parametrize("digits", [1, 9])
def test_the_calibration_table_has_no_group_of_fewer_than_twenty_rows(rows, digits):
    rng = np.random.default_rng(0)
    scores = np.sort(rng.uniform(0.1, 0.9, rows).round(digits))
    labels = rng.random(rows) < scores
    kept, _ = without_scores(totals(labels, scores, [3, 9]))
    assert kept.keys() == ({"confusion", "calibration"} if rows >= 20 else {"confusion"})
    if rows >= 20:
        (table,) = kept["calibration"]
        sizes, events, means = table[table[:, 0] > 0].T
        assert (sizes.sum(), sizes.min() >= 20) == (rows, True)
        groups = np.split(np.arange(rows), np.cumsum(sizes).astype(int)[:-1])
        assert events.tolist() == [labels[group].sum() for group in groups]
        np.testing.assert_allclose(means, [scores[group].mean() for group in groups], atol=6e-4)
        assert digits == 1 or len(sizes) == min(rows // 20, 10)

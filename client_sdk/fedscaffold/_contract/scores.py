"""A classifier's scores as sums, and the pooled metrics that follow from their totals.

Every site must cut scores into the same bins, so another way of cutting needs another sum's name.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold.errors import InvalidRequest

SCORE_COUNTS = "score_counts"
"""For each class that is scored: the other rows' scores by bin, and then its own rows'."""
CONFUSION = "confusion"
"""The rows by true class and then by predicted class."""
CALIBRATION = "calibration"
"""For each class that is scored and each group of rows: its rows, those of them in that class, and
their mean probability."""
POOLED_AUC = "pooled_auc"

_BINS = 1 << 17
_MOST_CLASSES = 128
_MOST_GROUPS, _LEAST_GROUP = 10, 20
# Bins are even in asinh(logit / _KNEE). They are 2e-6 wide at a logit of 0 and 0.02% of the logit
# further out, so scores that are all tiny, or all near a half, still fall into many.
_KNEE, _LARGEST_LOGIT = 0.01, 1e4
_AUC_TOLERANCE = 0.002
_SUM_TOLERANCE = 0.03  # for 16 bits, or two printed digits
_LEAST_LIKELIHOOD = float(np.log(np.finfo(np.float64).eps))

_log = logging.getLogger("fedscaffold")


def summarise(labels: Any, scores: Any, are_logits: bool) -> tuple[int, dict[str, float], Tensors]:
    """The number of rows, the site's own metrics with "loss" among them, and its sums."""
    scores = _as_numbers(scores, "scores")
    if scores.ndim not in (1, 2) or 0 in scores.shape[1:]:
        raise InvalidRequest(f"scores must be (rows,) or (rows, classes), not {scores.shape}")
    scores = scores[:, None] if scores.ndim == 1 else scores
    # A logit of −inf rules a class out, and a row needs one that is left.
    checked = scores.max(1) if are_logits and scores.shape[1] > 1 else scores
    if not (len(scores) and np.isfinite(checked).all()):  # such an evaluation is left out
        return len(scores), {"loss": np.nan}, {}
    logits = _as_logits(scores, are_logits)
    is_binary = logits.shape[1] == 1
    classes = max(logits.shape[1], 2)
    truth = _checked_labels(_as_numbers(labels, "labels"), len(logits), classes)
    if is_binary:
        predicted, own = logits[:, 0] > 0, np.where(truth, logits[:, 0], -logits[:, 0])
    else:
        predicted, own = logits.argmax(1), logits[np.arange(len(truth)), truth]
    losses = np.logaddexp(0, -own)
    metrics = {
        "loss": float(np.where(np.isinf(losses), -_LEAST_LIKELIHOOD, losses).mean()),
        "accuracy": float(np.mean(predicted == truth)),
    }
    if classes > _MOST_CLASSES:
        return len(truth), metrics, {}
    is_own = truth[:, None] == (np.array([1]) if is_binary else np.arange(classes))
    bins = _BINS // logits.shape[1]
    binned = [
        _counts(o, _bin(each, bins), bins) for o, each in zip(is_own.T, logits.T, strict=True)
    ]
    ranks = (np.unique(each, return_inverse=True)[1] for each in logits.T)
    exact = [_counts(o, each, len(each)) for o, each in zip(is_own.T, ranks, strict=True)]
    if (auc := _mean_auc(exact)) is not None:
        metrics["auc"] = auc
        if abs(auc - (_mean_auc(binned) or 0)) > _AUC_TOLERANCE:
            _log.warning("these scores lie so close together that pooled_auc takes some as ties")
    confusion = np.bincount(truth * classes + predicted, minlength=classes**2)
    sums = {CONFUSION: confusion.reshape(classes, classes), SCORE_COUNTS: np.stack(binned)}
    return len(truth), metrics, sums


def has_small_class(sums: Mapping[str, Array], least: int) -> bool:
    """Whether a site's own AUC is about fewer rows of some class than that."""
    if (confusion := sums.get(CONFUSION)) is None or confusion.ndim != 2:
        return False
    rows = [count for count in confusion.sum(1) if count]
    return len(rows) > 1 and bool(min(rows) < least)


def without_scores(totals: Mapping[str, Array]) -> tuple[Tensors, dict[str, float]]:
    """The totals that may be kept, and the pooled metrics. The histogram would list every row.

    Sites may give any sums under these names, so the shapes and values are not trusted.
    """
    kept = dict(totals)
    counts = kept.pop(SCORE_COUNTS, None)
    if counts is None or counts.shape[1:-1] != (2,) or not 0 <= counts.min() <= counts.max() < 1e99:
        return kept, {}
    if len(counts) <= _MOST_CLASSES and counts[0].sum() >= _LEAST_GROUP:
        kept[CALIBRATION] = np.stack([_calibration(each) for each in counts])
    auc = _mean_auc(list(counts))
    return dict(sorted(kept.items())), {} if auc is None else {POOLED_AUC: auc}


def _calibration(counts: Array) -> Array:
    """Groups of about equal size, by rising score. Tied scores share one, so some may be empty."""
    table, bins = np.zeros((_MOST_GROUPS, 3)), np.flatnonzero(counts.any(0))
    own, rows = counts[1, bins], counts[:, bins].sum(0)
    warped = ((bins + 0.5) / counts.shape[1] * 2 - 1) * np.arcsinh(_LARGEST_LOGIT / _KNEE)
    probabilities = np.exp(-np.logaddexp(0, -_KNEE * np.sinh(warped)))
    below, size = np.cumsum(rows), max(rows.sum() // _MOST_GROUPS, _LEAST_GROUP)
    start = 0
    for group in range(_MOST_GROUPS if len(bins) else 0):
        end = int(np.searchsorted(below, below[start] - rows[start] + size)) + 1
        rest = rows[end:].sum()
        if rest < max(size / 2, _LEAST_GROUP) or group == _MOST_GROUPS - 1:
            end = len(bins)
        mean = np.average(probabilities[start:end], weights=rows[start:end])
        table[group] = rows[start:end].sum(), own[start:end].sum(), round(mean, 3)
        if (start := end) == len(bins):
            break
    return table


def _mean_auc(by_class: list[Array]) -> float | None:
    """Each class against the rest, over the classes that have rows on both sides."""
    aucs = []
    for counts in by_class:
        others, own = counts[:, counts.any(0)].astype(np.float64)
        if pairs := own.sum() * others.sum():
            aucs.append((own * (np.cumsum(others) - others / 2)).sum() / pairs)
    return float(np.mean(aucs)) if aucs else None


def _counts(is_own: Array, places: Array, size: int) -> Array:
    return np.bincount(places + size * is_own, minlength=2 * size).reshape(2, size)


def _bin(logits: Array, bins: int) -> Array:
    warped = np.arcsinh(np.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT) / _KNEE)
    share = (warped / np.arcsinh(_LARGEST_LOGIT / _KNEE) + 1) / 2
    return np.asarray(np.clip(share * bins, 0, bins - 1), np.int64)


def _as_logits(scores: Array, are_logits: bool) -> Array:
    """The log-odds of each class, or with two classes those of class 1 alone."""
    if are_logits:
        if scores.shape[1] <= 2:
            return scores if scores.shape[1] == 1 else np.diff(scores)
        shifted = scores - scores.max(1, keepdims=True)
        odds = np.exp(shifted)
        is_top = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        # Summing the others apart keeps the digits that 1 − p loses for the top class.
        rest = np.where(is_top, 0, odds).sum(1, keepdims=True)
        with np.errstate(divide="ignore"):
            return np.asarray(shifted - np.log(np.where(is_top, rest, 1 + rest - odds)))
    if not 0 <= scores.min() <= scores.max() <= 1:
        raise InvalidRequest("scores must be probabilities from 0 to 1; for others, logits=True")
    if scores.shape[1] > 1 and np.abs(scores.sum(1) - 1).max() > _SUM_TOLERANCE:
        raise InvalidRequest(
            "the probabilities of a row's classes must add up to 1; take a softmax in place of "
            "sigmoids, or give the logits with logits=True"
        )
    probabilities = scores[:, 1:] if scores.shape[1] == 2 else scores
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(probabilities) - np.log1p(-probabilities))


def _checked_labels(labels: Array, rows: int, classes: int) -> Array:
    if labels.shape not in ((rows,), (rows, 1)):
        raise InvalidRequest(f"there are scores for {rows} rows, and labels of {labels.shape}")
    if not np.isin(labels, range(classes)).all():
        raise InvalidRequest(f"labels must be the numbers of classes, from 0 to {classes - 1}")
    return labels.reshape(rows).astype(np.int64)


def _as_numbers(values: Any, what: str) -> Array:
    # A framework's tensor gives a list whatever its device and dtype, and even with gradients.
    is_tensor = hasattr(values, "tolist") and not isinstance(values, np.ndarray)
    try:
        return np.asarray(values.tolist() if is_tensor else values, np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidRequest(f"{what} must be an array of numbers") from None

"""What a metric means, where its overall value comes from, and which sites do badly by it."""

import enum
import re
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedscaffold import Evaluation, ModelEvaluation

_SCORE_GAP, _ERROR_RATIO, _CHANCE_AUC = 0.1, 2.0, 0.6


class Source(enum.StrEnum):
    """Where an overall value comes from. The most trustworthy comes first."""

    POOLED = "all sites pooled"
    RECORDED = "recorded by the coordinator"
    MEAN = "mean of sites"


@dataclass(frozen=True)
class Meaning:
    title: str
    kind: Literal["auc", "score", "error", "unknown"]
    explanation: str


_KNOWN = {
    "auc": Meaning(
        "AUC", "auc", "How well the model tells cases from non-cases: 0.5 is chance, 1 is perfect."
    ),
    "accuracy": Meaning("Accuracy", "score", "The share of predictions that are right."),
    "sensitivity": Meaning("Sensitivity", "score", "The share of cases that the model finds."),
    "specificity": Meaning("Specificity", "score", "The share of non-cases that it clears."),
    "loss": Meaning("Error (loss)", "error", "How far off the predictions are. Lower is better."),
}
_WORDS_OF_KIND: dict[Literal["error", "auc", "score"], set[str]] = {
    "error": {"loss", "error", "mae", "mse", "rmse", "brier", "perplexity"},
    "auc": {"auc", "auroc", "rocauc", "aucroc"},
    "score": {
        *("auprc", "aucpr", "prauc", "accuracy", "acc", "sensitivity", "specificity"),
        *("recall", "precision", "f1", "dice", "iou", "miou"),
    },
}
_PRECISION_RECALL = {"pr", "prc", "precision"}
_SPREAD = {"std", "sd", "se", "var", "ci"}


def meaning_of(metric: str, keep_best: tuple[str, str] | None = None) -> Meaning:
    """What a metric means, by the job's `keep_best` and then by the words of its name."""
    words = _words_of(metric)
    if "auc" in words and words & _PRECISION_RECALL:  # for that curve, chance is not 0.5
        words = words - {"auc"} | {"auprc"}
    kinds = [
        kind for kind, known in _WORDS_OF_KIND.items() if words & known and not words & _SPREAD
    ]
    if keep_best and keep_best[0] == metric:
        lower = keep_best[1] == "min"
        kinds = [kind for kind in kinds if (kind == "error") == lower]
        kinds.append("error" if lower else "score")
    if not kinds:
        return Meaning(metric, "unknown", "")
    if known := _KNOWN.get(metric):
        return known
    if kinds[0] == "auc":
        return Meaning(metric, "auc", _KNOWN["auc"].explanation)
    return Meaning(metric, kinds[0], f"{'Lower' if kinds[0] == 'error' else 'Higher'} is better.")


def _words_of(metric: str) -> set[str]:
    """A name's words, also cut at capitals, as in torchmetrics' BinaryAUROC and BinaryF1Score."""
    cut = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", metric)
    return set(re.findall(r"[a-z0-9]+", f"{metric} {cut}".lower()))


def importance(metric: str, keep_best: tuple[str, str] | None = None) -> tuple[bool, int, str]:
    """A sort key."""
    rank = ("auc", "score", "error", "unknown").index(meaning_of(metric, keep_best).kind)
    return keep_best is None or metric != keep_best[0].removeprefix("pooled_"), rank, metric


def site_result(result: Evaluation, metric: str) -> float | None:
    return result.loss if metric == "loss" else result.metrics.get(metric)


class Result(NamedTuple):
    """One figure about a model. The coordinator's own cover no sites and no rows."""

    metric: str
    source: Source
    value: float
    sites: int
    rows: int


def overall_results(evaluation: ModelEvaluation) -> Iterator[Result]:
    loss = {} if evaluation.loss is None else {"loss": evaluation.loss}
    for metric, value in (loss | evaluation.metrics).items():
        sites, rows = evaluation.metric_sites.get(metric), evaluation.metric_examples.get(metric, 0)
        if sites is None:
            yield Result(metric, Source.RECORDED, value, 0, 0)
        elif metric == "pooled_auc":
            yield Result("auc", Source.POOLED, value, sites, rows)
        else:
            yield Result(metric, Source.MEAN, value, sites, rows)


@dataclass(frozen=True)
class Shortfall:
    value: float
    typical: float
    near_chance: bool


def shortfalls(meaning: Meaning, results: Mapping[str, float]) -> dict[str, Shortfall]:
    """The sites that do much worse than the median site, or little better than chance."""
    if meaning.kind == "unknown" or not results:
        return {}
    # Of two middle values the better is typical, so that one of two sites can stand out.
    median = statistics.median_low if meaning.kind == "error" else statistics.median_high
    typical = median(results.values())
    found = {}
    for site, value in results.items():
        if meaning.kind == "error":
            far = typical > 0 and value > _ERROR_RATIO * typical
        else:
            far = typical - value > _SCORE_GAP * max(typical, 1)  # which suits percentages too
        near_chance = meaning.kind == "auc" and value < _CHANCE_AUC
        if far or near_chance:
            found[site] = Shortfall(value, typical, near_chance)
    return found

"""What a metric means, where its overall value comes from, and which sites do badly by it."""

import enum
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedscaffold import ModelEvaluation

_SCORE_GAP, _ERROR_RATIO, _CHANCE_AUC, _CLEAR_AUC = 0.1, 2.0, 0.6, 0.62
_STANDARD_ERRORS, _GAP_FOR_ANY_ROWS = 3, 0.3
_FIRST_MODEL_FOR_ERRORS = 5


class Source(enum.StrEnum):
    """Where an overall value comes from. The most trustworthy comes first."""

    POOLED = "sites pooled"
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


def site_results(evaluation: ModelEvaluation) -> dict[str, dict[str, float]]:
    """For each metric, the value of each site that gave it."""
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for site, result in evaluation.members.items():
        for metric, value in {**result.metrics, "loss": result.loss}.items():
            found[metric][site] = value
    return found


class Result(NamedTuple):
    """One figure about a model. The coordinator's own cover no sites and no rows."""

    metric: str
    source: Source
    value: float
    model: int
    sites: int
    rows: int

    @property
    def name(self) -> str:
        """What the service calls it."""
        return f"pooled_{self.metric}" if self.source is Source.POOLED else self.metric


def overall_results(evaluation: ModelEvaluation) -> Iterator[Result]:
    loss = {} if evaluation.loss is None else {"loss": evaluation.loss}
    for metric, value in (loss | evaluation.metrics).items():
        sites, rows = evaluation.metric_sites.get(metric), evaluation.metric_examples.get(metric, 0)
        if sites is None:
            yield Result(metric, Source.RECORDED, value, evaluation.model, 0, 0)
        elif metric == "pooled_auc":
            yield Result("auc", Source.POOLED, value, evaluation.model, sites, rows)
        else:
            yield Result(metric, Source.MEAN, value, evaluation.model, sites, rows)


class Shortfall(NamedTuple):
    """A site's result that is much worse than the others' on the same model."""

    metric: str
    title: str
    model: int
    value: float
    rows: int
    typical: float
    near_chance: bool


def shortfalls(
    model: int,
    results: Mapping[str, Mapping[str, float]],
    rows: Mapping[str, float],
    keep_best: tuple[str, str] | None,
    *,
    is_final: bool,
) -> dict[str, list[Shortfall]]:
    """The sites that do badly on one model, whose `results` are by metric and then by site.

    Every site starts near chance, so that counts only once the others are past it, or at the end.
    """
    ranked = sorted(filter(results.get, results), key=lambda m: importance(m, keep_best))
    meanings = {metric: meaning_of(metric, keep_best) for metric in ranked}
    # A site's loss also reflects its mix of cases, so it decides only where no score does.
    is_scored = any(each.kind in ("auc", "score") for each in meanings.values())
    is_early = model < _FIRST_MODEL_FOR_ERRORS and not is_final  # each error falls at its own pace
    found: dict[str, list[Shortfall]] = {}
    for metric, meaning in meanings.items() if model or is_final else ():
        is_error = meaning.kind == "error"
        is_outranked = is_scored and keep_best != (metric, "min")
        if meaning.kind == "unknown" or (is_error and (is_early or is_outranked)):
            continue
        # Of two middle values the better is typical, so that one of two sites can stand out.
        median = statistics.median_low if is_error else statistics.median_high
        typical = median(results[metric].values())
        judges_chance = meaning.kind == "auc" and (is_final or typical >= _CLEAR_AUC)
        for site, value in results[metric].items():
            if is_error:
                far = typical > 0 and value > _ERROR_RATIO * typical
            else:
                far = _is_far_below(value, typical, rows[site])
            near_chance = judges_chance and value < _CHANCE_AUC
            if far or near_chance:
                figures = value, int(rows[site]), typical, near_chance
                found.setdefault(site, []).append(Shortfall(metric, meaning.title, model, *figures))
    return found


def _is_far_below(score: float, typical: float, rows: float) -> bool:
    """Whether the gap matters, and is more than chance gives a share of so few rows."""
    whole = 100 if 1 < typical <= 100 else 1
    share = (score + typical) / 2 / whole
    chance = _STANDARD_ERRORS * math.sqrt(max(share * (1 - share), 0) / max(rows, 1))
    return typical - score > max(
        _SCORE_GAP * max(typical, 1), whole * min(chance, _GAP_FOR_ANY_ROWS)
    )

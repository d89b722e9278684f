"""Tensors as .npy blobs and records, and the `fedscaffold.*` keys that explain them."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, MetricRecord, RecordDict

from fedscaffold._contract.checks import (
    Refusal,
    canonical_name,
    finite_metrics,
    is_printable,
    quoted,
    real_number,
)
from fedscaffold._contract.equations import mean_metric
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import PrivacySpent
from fedscaffold._tooling import Update
from fedscaffold.errors import InvalidUpdate

Value = TypeVar("Value")

PREFIX = "fedscaffold."
LR_SUM, FORM, LEAVE = "fedscaffold.lr_sum", "fedscaffold.form", "fedscaffold.leave"
EPSILON, DELTA = "fedscaffold.epsilon", "fedscaffold.delta"
NAME, ROUND, JOB = "fedscaffold.name", "fedscaffold.round", "fedscaffold.job"
LAYOUT, MEMBER, EVALUATES = "fedscaffold.layout", "fedscaffold.member", "fedscaffold.evaluates"
UNTRAINED, COUNTED_ROUNDS = "fedscaffold.untrained", "fedscaffold.counted_rounds"
ARRAYS, CORRECTION, CONFIG, METRICS = "arrays", "correction", "config", "metrics"
EXAMPLES = "num-examples"
VARIATE_FORMS = ("variate", "variate_delta")


def read_npy(blob: bytes, name: object, refusal: Refusal, declared_dtype: str = "") -> Array:
    try:
        array: Array = np.lib.format.read_array(io.BytesIO(blob), allow_pickle=False)
        # The format has no name for bfloat16, and stores it as pairs of bytes.
        return array.view(ml_dtypes.bfloat16) if declared_dtype == "bfloat16" else array
    except Exception as error:  # a damaged header raises anything from TokenError to MemoryError
        raise refusal(f"tensor {quoted(name)} is not a NumPy array: {quoted(error)}") from None


def variates_of_update(update: Update) -> dict[str, Any]:
    """Maps the name of the update's form to its tensors, unless that form is `lr_sum`."""
    return {f: tensors for f in VARIATE_FORMS if (tensors := getattr(update, f)) is not None}


def metrics_of_update(update: Update) -> dict[str, float]:
    """All of an update that is not a tensor or its example count."""
    metrics = finite_metrics(update.metrics, InvalidUpdate)
    if isinstance(update.lr_sum, Mapping):
        for name, value in update.lr_sum.items():
            metrics[f"{LR_SUM}.{name}"] = real_number(value, "lr_sum", InvalidUpdate)
    elif update.lr_sum is not None:
        metrics[LR_SUM] = real_number(update.lr_sum, "lr_sum", InvalidUpdate)
    metrics |= {f"{UNTRAINED}.{name}": 1.0 for name in update.untrained}
    if update.privacy is not None:
        metrics |= {EPSILON: float(update.privacy.epsilon), DELTA: float(update.privacy.delta)}
    return metrics


def update_of_reply(
    weights: Tensors, variates: Mapping[str, Any], examples: Any, metrics: Mapping[str, Any]
) -> Update:
    """The update in a reply. `variates` maps the name of a form to its tensors."""
    by_tensor = {
        key.removeprefix(f"{LR_SUM}."): value
        for key, value in metrics.items()
        if key.startswith(f"{LR_SUM}.")
    }
    if by_tensor and LR_SUM in metrics:
        raise InvalidUpdate(f"its metrics have both {LR_SUM} and one for each tensor")
    return Update(
        weights=weights,
        lr_sum=by_tensor or metrics.get(LR_SUM),
        untrained=untrained_in(metrics),
        examples=examples or None,
        metrics=finite_numbers(metrics),
        privacy=privacy_in(metrics),
        **variates,
    )


def privacy_in(values: Mapping[str, Any]) -> PrivacySpent | None:
    if EPSILON in values and DELTA in values:
        return PrivacySpent(epsilon=values[EPSILON], delta=values[DELTA])
    return None


def untrained_in(metrics: Mapping[str, Any]) -> list[str]:
    return [k.removeprefix(f"{UNTRAINED}.") for k in metrics if k.startswith(f"{UNTRAINED}.")]


def named_form(metrics: Mapping[str, Any]) -> str | None:
    """The form of the tensors that follow the weights in a packed list; None for `lr_sum`."""
    form = metrics.get(FORM)
    if form in VARIATE_FORMS:
        return str(form)
    if form not in (None, "lr_sum"):
        raise InvalidUpdate(f"{FORM} must be 'variate' or 'variate_delta', not {quoted(form)}")
    if not any(key.startswith(LR_SUM) for key in metrics):
        raise InvalidUpdate(
            f"its metrics have neither {LR_SUM} nor {FORM}; "
            "a client that keeps its own variate needs variates_on='clients'"
        )
    return None


def without_reserved(metrics: Mapping[str, Value]) -> dict[str, Value]:
    return {key: value for key, value in metrics.items() if not key.startswith(PREFIX)}


def finite_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that the job's history can take. Flower's may also be text, bytes or lists."""
    named = {canonical_name(key).strip(): value for key, value in without_reserved(metrics).items()}
    return {
        name: float(value)
        for name, value in named.items()
        if isinstance(value, Real) and math.isfinite(value) and name and is_printable(name)
    }


def to_record(tensors: Mapping[str, Any]) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(np.asarray(array)) for name, array in tensors.items()})


def from_record(record: ArrayRecord, refusal: Refusal) -> Tensors:
    return {name: read_npy(a.data, name, refusal, a.dtype) for name, a in record.items()}


def metrics_in(content: RecordDict) -> dict[str, Any]:
    return {k: v for record in content.metric_records.values() for k, v in record.items()}


def update_in(content: RecordDict) -> Update | None:
    """The update in a reply, or None for a client that leaves."""
    metrics = metrics_in(content)
    if metrics.get(LEAVE):
        return None
    records = content.array_records
    if ARRAYS not in records:
        raise InvalidUpdate(f"it has no ArrayRecord named {ARRAYS!r}")
    variates = {f: from_record(records[f], InvalidUpdate) for f in VARIATE_FORMS if f in records}
    examples = metrics.pop(EXAMPLES, None)
    return update_of_reply(from_record(records[ARRAYS], InvalidUpdate), variates, examples, metrics)


def without_reserved_metrics(content: RecordDict) -> RecordDict:
    records = {
        name: MetricRecord(without_reserved(r)) for name, r in content.metric_records.items()
    }
    return RecordDict({**content, **records})


def mean_record(contents: list[RecordDict], weighted_by_key: str) -> MetricRecord:
    """Each metric's mean over the replies that have it. Flower's own raises unless all do."""
    by_name: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
    for content in contents:
        metrics = metrics_in(content)
        weight = metrics.pop(weighted_by_key, None) or 1
        for name, value in metrics.items():
            by_name[name].append((weight, np.array(value, float)))
    means = MetricRecord()
    for name, terms in by_name.items():
        if len(shapes := {value.shape for _, value in terms}) == 1:  # a metric may be a list
            places = range(terms[0][1].size)
            flat = [mean_metric((weight, value.item(i)) for weight, value in terms) for i in places]
            means[name] = np.reshape(flat, shapes.pop()).tolist()
    return means

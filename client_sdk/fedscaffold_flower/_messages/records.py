"""Named tensors and metrics in the records of Flower's Message API."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict

from fedscaffold._contract.checks import Refusal
from fedscaffold._contract.manifest import Tensors
from fedscaffold._tooling import Update
from fedscaffold.errors import InvalidUpdate
from fedscaffold_flower._messages.contents import (
    LEAVE,
    VARIATE_FORMS,
    read_npy,
    update_of_reply,
    without_reserved,
)
from fedscaffold_service.algorithms import mathematics

ARRAYS, CORRECTION, CONFIG, METRICS = "arrays", "correction", "config", "metrics"
EXAMPLES = "num-examples"


def to_record(tensors: Mapping[str, Any]) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in tensors.items()})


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


def mean_metrics(contents: list[RecordDict], weighted_by_key: str) -> MetricRecord:
    """Each metric's mean over the replies that have it. Flower's own raises unless all do."""
    by_name: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
    for content in contents:
        metrics = metrics_in(content)
        weight = metrics.pop(weighted_by_key, None) or 1
        for name, value in metrics.items():
            by_name[name].append((weight, np.array(value, float)))
    means = MetricRecord()
    for name, terms in by_name.items():
        if len(shapes := {value.shape for _, value in terms}) == 1:
            weighted = mathematics.weighted_sum(terms, shapes.pop())
            means[name] = (weighted / sum(weight for weight, _ in terms)).tolist()
    return means

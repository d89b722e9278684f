"""The aggregation in which the service reads each contribution, and keeps every variate."""

from fedscaffold_service.aggregation.clear.blobs import members_blobs
from fedscaffold_service.aggregation.clear.downloads import download
from fedscaffold_service.aggregation.clear.intake import take_update
from fedscaffold_service.aggregation.clear.planning import is_due, plan
from fedscaffold_service.aggregation.clear.round_sum import sum_round
from fedscaffold_service.aggregation.clear.sums import (
    sum_enrollment,
    sum_evaluation,
    take_evaluation_sums,
    take_sums,
)

__all__ = [
    "download",
    "is_due",
    "members_blobs",
    "plan",
    "sum_enrollment",
    "sum_evaluation",
    "sum_round",
    "take_evaluation_sums",
    "take_sums",
    "take_update",
]

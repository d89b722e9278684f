"""The aggregation in which the service reads each contribution, and keeps every variate."""

from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation.clear.blobs import members_blobs
from fedscaffold_service.aggregation.clear.downloads import download
from fedscaffold_service.aggregation.clear.intake import take_update
from fedscaffold_service.aggregation.clear.planning import is_due, plan
from fedscaffold_service.aggregation.clear.round_sum import sum_round
from fedscaffold_service.aggregation.clear.sums import (
    add_up_sums,
    take_evaluation_sums,
    take_sums,
)
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.schedule import advance
from fedscaffold_service.rules.state import JobState

__all__ = [
    "add_up_sums",
    "advance",
    "download",
    "is_due",
    "members_blobs",
    "note_request",
    "plan",
    "recover",
    "sum_round",
    "take_evaluation_sums",
    "take_sums",
    "take_update",
]


def note_request(state: JobState, member: str, request: pb.FetchRoundRequest, now: float) -> None:
    """What a site holds is only a cache."""


def recover(state: JobState, blob: Blob, now: float) -> bool:
    return False

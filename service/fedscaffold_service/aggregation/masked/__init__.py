"""The aggregation in which the service reads only sums. masking.proto specifies it."""

from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2
from fedscaffold_service.aggregation import held_model
from fedscaffold_service.aggregation.interface import RoundDownload
from fedscaffold_service.aggregation.masked.intake import (
    take_evaluation_sums,
    take_sums,
    take_update,
)
from fedscaffold_service.aggregation.masked.planning import is_due, members_blobs, plan
from fedscaffold_service.aggregation.masked.rosters import advance, note_request, recover
from fedscaffold_service.aggregation.masked.unmasking import MaskedRoundSum as sum_round
from fedscaffold_service.aggregation.masked.unmasking import add_up_sums
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Downloads
from fedscaffold_service.tensors.stored import StartingPoint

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


def download(
    downloads: Downloads,
    state: JobState,
    member: str,
    request: pb.FetchRoundRequest,
    start: StartingPoint | None,
    lease: Lease,
) -> RoundDownload:
    tensors, changes = held_model.download(downloads, state, request, lease)
    if start is None:
        return RoundDownload(tensors, pb.RoundHeader(changes=changes))
    key = state.members[member].variate_key
    own = masking_pb2.MaskedVariate(key=key, sends_initial=bool(start.c_i and not key))
    if own.sends_initial:
        tensors += downloads.member_variate(start.c_i)
    tensors += downloads.as_sites_take_it(start, packed=changes is not None)
    return RoundDownload(tensors, pb.RoundHeader(changes=changes, masked=own))

"""A member's download: the model, and its correction or what it needs to work that out."""

from fedscaffold._contract import equations
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation import held_model
from fedscaffold_service.aggregation.interface import RoundDownload
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download, Downloads
from fedscaffold_service.tensors.stored import StartingPoint


def download(
    downloads: Downloads,
    state: JobState,
    member: str,
    request: pb.FetchRoundRequest,
    start: StartingPoint | None,
    lease: Lease,
) -> RoundDownload:
    tensors, changes = held_model.download(downloads, state, request, lease)
    if changes is None:
        return RoundDownload(tensors + _correction(downloads, start) if start else tensors)
    own = state.members[member]
    if own.variate and own.variate_digest and own.variate_digest in request.holdings.variates:
        changes.held_variate = own.variate_digest
    elif (own.variate or state.record.initial_variates) is None:
        changes.zero_variate = True
    elif start:
        tensors += downloads.member_variate(start.c_i)
    if start:
        tensors += downloads.as_sites_take_it(start, packed=True)
    return RoundDownload(tensors, pb.RoundHeader(changes=changes))


def _correction(downloads: Downloads, start: StartingPoint) -> Download:
    c, c_i = downloads.as_sites_take_it(start, packed=False), downloads.member_variate(start.c_i)
    return Download(c.nbytes, map(equations.correction, c.arrays, c_i.arrays))

"""Takes in a site's offer, which stands for its values, and later its masked words."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from fedscaffold._contract import masks
from fedscaffold._contract.checks import Refusal
from fedscaffold._contract.sums import (
    MOST_EVALUATION_VALUES,
    Shapes,
    check_same_shapes,
    checked_shapes,
    shapes_from_proto,
)
from fedscaffold.errors import InvalidRequest, InvalidUpdate
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2
from fedscaffold_service.aggregation.interface import KeepSums, UpdateTerms, check_norms
from fedscaffold_service.aggregation.masked.sums import EvaluationSum
from fedscaffold_service.aggregation.masked.unmasking import WordFrames
from fedscaffold_service.rules.records import Blob, StoredOffer, StoredSums, StoredUpdate
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.layout import Layout
from fedscaffold_service.tensors.stored import StoredTensors
from fedscaffold_service.tensors.upload import Data, Upload

T = TypeVar("T")
Offering = pb.UpdateHeader | pb.SumsHeader | pb.SubmitEvaluationRequest


class _Offered(Upload[T]):
    """An upload that has no chunks."""

    def __init__(self, result: T, refusal: Refusal) -> None:
        super().__init__(0, iter(()))
        self._result, self.refusal = result, refusal

    def _commit(self) -> T:
        return self._result


class WordsUpload(Upload[Blob | None]):
    refusal = InvalidUpdate

    def __init__(self, frames: WordFrames, lease: Lease) -> None:
        self._writer = lease.new_blob()
        parts = [(each.nbytes, self._append) for each in frames.all]
        super().__init__(sum(nbytes for nbytes, _ in parts), iter(parts))

    def _append(self, data: Data) -> None:
        self._writer.append(np.frombuffer(data, np.uint8))

    def _commit(self) -> Blob | None:
        return self._writer.commit()


def take_update(
    stored: StoredTensors, layout: Layout, header: pb.UpdateHeader
) -> Callable[[UpdateTerms, Lease], Upload[StoredUpdate]]:
    return partial(_begin_update, layout, header)


def _begin_update(
    layout: Layout, header: pb.UpdateHeader, terms: UpdateTerms, lease: Lease
) -> Upload[StoredUpdate]:
    manifest, norms = layout.manifest, header.norms
    corrected = len(manifest.variates) if terms.algorithm.keeps_variates else 0
    offer, said = _checked(header, len(manifest.uploaded) + corrected, InvalidUpdate)
    if (len(said.rates), len(said.skews)) != (len(manifest.uploaded), corrected):
        raise InvalidUpdate("the offer's rates or skews do not fit the job's tensors")
    has_variate = {spec.name for spec in manifest.variates if corrected}
    if any(
        said.rates[n] for n, spec in enumerate(manifest.uploaded) if spec.name not in has_variate
    ):
        raise InvalidUpdate("the offer gives a rate for a tensor that is not corrected")
    if not all(0 <= norm < math.inf for norm in (norms.update, norms.variate, norms.drift)):
        raise InvalidUpdate("the update's norms must be finite and at least 0")
    check_norms(norms.update, norms.variate, terms.options)
    still = (masking_pb2.ACTIVITY_UNTRAINED, masking_pb2.ACTIVITY_UNCHANGED)
    unchanged = {n: s.name for n, s in enumerate(manifest.uploaded) if said.activity[n] in still}
    untrained = list(said.activity).count(masking_pb2.ACTIVITY_UNTRAINED)
    update = StoredUpdate(
        norm=norms.update,
        bytes_up=0,
        took_no_step=0 < untrained == len(manifest.trainable),
        offer=replace(offer, unchanged=unchanged),
        variate_key=offer.key if corrected else b"",
        drift=norms.drift if norms.HasField("drift") else None,
    )
    return _Offered(update, InvalidUpdate)


def take_sums(header: pb.SumsHeader, shapes: Shapes, lease: Lease) -> Upload[StoredSums]:
    return _Offered(StoredSums(None, header.examples, _sums_offer(header, shapes)), InvalidRequest)


def take_evaluation_sums(request: pb.SubmitEvaluationRequest) -> KeepSums:
    shapes = shapes_from_proto(each.spec for each in request.sums)
    if list(checked_shapes(shapes, MOST_EVALUATION_VALUES)) != list(shapes):
        raise InvalidRequest("the sums are not in the order of their names")
    offer = _sums_offer(request, shapes)

    def keep(state: JobState, member: str) -> None:
        each = EvaluationSum(state, request.model, request.average)
        offers = each.offers()
        if (other := next((o for name, o in offers.items() if name != member), None)) is not None:
            whose = "those of the site that evaluated this model first"
            check_same_shapes(shapes, other.shapes, whose)
        if member not in offers and each.name not in state.record.rosters:
            each.put(member, offer)

    return keep


def _sums_offer(request: pb.SumsHeader | pb.SubmitEvaluationRequest, shapes: Shapes) -> StoredOffer:
    offer, said = _checked(request, len(shapes), InvalidRequest)
    if said.rates or said.skews or said.restarts_variates:
        raise InvalidRequest("the offer has fields that are for an update only")
    return replace(offer, shapes=shapes, examples=request.examples)


def _checked(
    request: Offering, pieces: int, refusal: Refusal
) -> tuple[StoredOffer, masking_pb2.Statement]:
    if not request.HasField("offer"):
        raise refusal("the job has secure_aggregation, so it takes an offer in place of values")
    offer = request.offer
    try:
        said = masks.verified(offer)
    except ValueError as error:
        raise refusal(f"the offer {error}") from None
    if said.member != request.member or len(said.bounds) != pieces:
        raise refusal(f"the offer must be in this member's name, and have {pieces} pieces")
    process = request.job.process
    return StoredOffer(said.exchange_key, offer.statement, offer.signature, process), said

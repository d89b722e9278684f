"""Takes in a member's sums of either kind, and adds up all members'."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.sums import LARGEST_VALUE, OUT_OF_RANGE, Shapes, sums_from_proto
from fedscaffold.errors import CorruptData, InvalidRequest
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation.interface import KeepSums
from fedscaffold_service.algorithms.mathematics import weighted_sum
from fedscaffold_service.rules import totals
from fedscaffold_service.rules.records import StoredSums
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.layout import Block
from fedscaffold_service.tensors.stored import StoredTensors
from fedscaffold_service.tensors.sums import layout_of_sums, packed
from fedscaffold_service.tensors.upload import Data, Upload


def take_sums(header: pb.SumsHeader, shapes: Shapes, lease: Lease) -> Upload[StoredSums]:
    return _SumsUpload(shapes, header.examples, lease)


class _SumsUpload(Upload[StoredSums]):
    refusal = InvalidRequest

    def __init__(self, shapes: Shapes, examples: int, lease: Lease) -> None:
        self._writer, self._examples = lease.new_blob(), examples
        blocks = layout_of_sums(shapes).blocks
        parts = ((block.nbytes, partial(self._take_block, block)) for block in blocks)
        super().__init__(sum(block.nbytes for block in blocks), parts)

    def _take_block(self, block: Block, data: Data) -> None:
        values = np.frombuffer(data, block.dtype)
        self._refuse_if(~(np.abs(values) <= LARGEST_VALUE), block, "the sum", OUT_OF_RANGE)
        self._writer.append(values)

    def _commit(self) -> StoredSums:
        return StoredSums(self._writer.commit(), self._examples)


def add_up_sums(
    stored: StoredTensors, plan: totals.Plan | totals.EvaluationPlan
) -> Iterator[Array]:
    assert isinstance(plan, totals.Plan)  # an evaluation's sums are kept beside it

    def terms(block: Block) -> Iterator[tuple[int, Array]]:
        for name, sums in plan.addends.items():
            try:
                yield 1, stored.weights(sums.values, block)
            except CorruptData as error:
                raise CorruptData(
                    f"{error}; it holds the sums of member {name!r}, and eviction drops them"
                ) from None

    return (weighted_sum(terms(block), block.size) for block in layout_of_sums(plan.shapes).blocks)


def take_evaluation_sums(request: pb.SubmitEvaluationRequest) -> KeepSums:
    sums = packed(sums_from_proto(request.sums))
    return lambda state, member: sums

"""What a job needs of an aggregation. The site's half is in `fedscaffold._site.aggregation`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.options import JobOptions
from fedscaffold._contract.sums import Shapes
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import tensor_pb2
from fedscaffold_service.algorithms.algorithm import Algorithm
from fedscaffold_service.rules import closing, totals
from fedscaffold_service.rules.records import Blob, StoredUpdate
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.evaluation_sums import PackedSums
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download, Downloads
from fedscaffold_service.tensors.layout import Frames, Layout
from fedscaffold_service.tensors.reduction import RoundSum
from fedscaffold_service.tensors.stored import StartingPoint, StoredTensors
from fedscaffold_service.tensors.upload import Upload

DescribedBlob = tuple[Blob | None, str, Frames]
"""A blob, what it holds in words, and its frames."""


class RoundDownload(Struct, frozen=True):
    tensors: Download
    header: pb.RoundHeader | None = None
    """Fields to add to the round's header, which say how the tensors are laid out."""


class UpdateTerms(Struct, frozen=True):
    """What an update is measured against."""

    start: StartingPoint
    options: JobOptions
    algorithm: Algorithm
    server_learning_rate: float


class Aggregation(Protocol):
    """The service's half of one way to carry updates, sums at enrollment and evaluations' sums.

    A package's functions implement it, and keep nothing between calls. Those that take the job's
    state run in a transaction, and do no I/O.
    """

    def download(
        self,
        downloads: Downloads,
        state: JobState,
        member: str,
        request: pb.FetchRoundRequest,
        start: StartingPoint | None,
        lease: Lease,
    ) -> RoundDownload:
        """The latest model and, with `start`, what the member needs for its correction."""

    def take_update(
        self, stored: StoredTensors, layout: Layout, header: pb.UpdateHeader
    ) -> Callable[[UpdateTerms, Lease], Upload[StoredUpdate]]:
        """Checks the header. The result begins the upload, if the job wants the update."""

    def take_sums(self, shapes: Shapes, lease: Lease) -> Upload[Blob | None]:
        """Begins the upload of a member's sums at enrollment."""

    def take_evaluation_sums(self, messages: Sequence[tensor_pb2.SumValues]) -> PackedSums:
        """Checks an evaluation's sums, and gives the bytes to keep until they are added up."""

    def is_due(self, state: JobState) -> bool:
        """Whether `plan` would give one. It is asked after every change, so it must be quick."""

    def plan(self, state: JobState) -> closing.Plan | totals.Plan | None:
        """The sum that is complete, or the one that a departure calls for.

        Its result is committed only if this still gives an equal plan.
        """

    def sum_round(self, stored: StoredTensors, layout: Layout, plan: closing.Plan) -> RoundSum:
        """The sum of a round's updates, and of the variates."""

    def sum_enrollment(self, stored: StoredTensors, plan: totals.Plan) -> Iterator[Array]:
        """The totals of the sums at enrollment, block by block."""

    def sum_evaluation(self, shapes: Shapes, members_sums: Iterable[bytes]) -> Tensors:
        """The totals of what `take_evaluation_sums` gave, which comes in the members' order."""

    def members_blobs(self, state: JobState, layout: Layout) -> Iterator[DescribedBlob]:
        """The blobs that hold single members' contributions, for a backup and for `check`."""

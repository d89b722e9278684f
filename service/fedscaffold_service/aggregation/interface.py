"""What a job needs of an aggregation. The site's half is in `fedscaffold._site.aggregation`."""

from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec import Struct

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.options import JobOptions
from fedscaffold._contract.sums import Shapes
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.algorithms.algorithm import Algorithm
from fedscaffold_service.rules import closing, totals
from fedscaffold_service.rules.records import Blob, StoredSums, StoredUpdate
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.store.results import PackedSums
from fedscaffold_service.tensors.download import Download, Downloads
from fedscaffold_service.tensors.layout import Frames, Layout
from fedscaffold_service.tensors.reduction import RoundSum
from fedscaffold_service.tensors.stored import StartingPoint, StoredTensors
from fedscaffold_service.tensors.upload import Diverged, Upload

DescribedBlob = tuple[Blob | None, str, Frames]
"""A blob, what it holds in words, and its frames."""


Plan = closing.Plan | totals.Plan | totals.EvaluationPlan

KeepSums = Callable[[JobState, str], PackedSums | None]
"""Keeps a member's sums in the state, or gives the bytes to keep beside its evaluation."""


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


def check_norms(update: float, variate: float, options: JobOptions) -> None:
    for what, norm in (("update", update), ("variate", variate)):
        if (bound := getattr(options, f"max_{what}_norm")) is not None and norm > bound:
            raise Diverged(f"the {what}'s norm is {norm:.6g}, above max_{what}_norm, {bound:g}")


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

    def take_sums(self, header: pb.SumsHeader, shapes: Shapes, lease: Lease) -> Upload[StoredSums]:
        """Begins the upload of a member's sums at enrollment."""

    def take_evaluation_sums(self, request: pb.SubmitEvaluationRequest) -> KeepSums:
        """Checks an evaluation's sums."""

    def note_request(
        self, state: JobState, member: str, request: pb.FetchRoundRequest, now: float
    ) -> None:
        """Acts on what a member says that it holds, before it is given a round."""

    def advance(self, state: JobState, now: float) -> float:
        """Runs `schedule.advance`, with any rules of its own, such as for a departure."""

    def recover(self, state: JobState, blob: Blob, now: float) -> bool:
        """Does without a damaged blob if it can. Otherwise the job fails."""

    def is_due(self, state: JobState) -> bool:
        """Whether `plan` would give one. It is asked after every change, so it must be quick."""

    def plan(self, state: JobState) -> Plan | None:
        """The sum that is complete, or the one that a departure calls for.

        Its result is committed only if this still gives an equal plan.
        """

    def sum_round(self, stored: StoredTensors, layout: Layout, plan: closing.Plan) -> RoundSum:
        """The sum of a round's updates, and of the variates."""

    def add_up_sums(
        self, stored: StoredTensors, plan: totals.Plan | totals.EvaluationPlan
    ) -> Iterator[Array]:
        """The totals of sums that `plan` gave, block by block."""

    def members_blobs(self, state: JobState, layout: Layout) -> Iterator[DescribedBlob]:
        """The blobs that hold single members' contributions, for a backup and for `check`."""

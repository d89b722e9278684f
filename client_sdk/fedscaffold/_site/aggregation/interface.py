"""What a site needs of an aggregation. The other half is in `fedscaffold_service.aggregation`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from fedscaffold._contract.compression import Compression
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._contract.wire import ChunkReader
from fedscaffold._site.policy import Policy
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.lanes import Link
from fedscaffold._transport.streams import upload
from fedscaffold.v1 import aggregation_pb2 as pb

Start = TypeVar("Start")
"""What an aggregation keeps of a round's download, to make the upload from."""

ReadWeights = Callable[[Tensors], Tensors]
"""Given the tensors that have been read, it reads the others and gives the whole model."""


@dataclass(frozen=True)
class Enrollment:
    """How a site has joined its job."""

    request: pb.EnrollRequest
    reply: pb.EnrollResponse
    policy: Policy
    state_dir: Path | None
    owner: str


class Aggregation(ABC, Generic[Start]):
    """The site's half of one way to carry updates, sums at enrollment and evaluations' sums.

    Each `send` gives the receipt's code. The defaults suit one whose work ends with that call.
    """

    def __init__(self, connection: Connection, link: Link, manifest: Manifest) -> None:
        self._connection, self._link, self._manifest = connection, link, manifest

    @abstractmethod
    def describe(self, request: pb.FetchRoundRequest) -> None:
        """Adds to the request what the service must know to make this site's download."""

    @abstractmethod
    def read_download(
        self,
        header: pb.RoundHeader,
        reader: ChunkReader,
        read_weights: ReadWeights,
        compression: Compression | None,
    ) -> tuple[Tensors, Tensors, Start | None]:
        """The weights and, for a round to train, each trainable tensor's correction and a start.

        `compression` is what the site wants for that round's upload.
        """

    @abstractmethod
    def send_update(
        self, header: pb.UpdateHeader, arrays: Sequence[Array], start: Start | None, lanes: int
    ) -> int:
        """Sends what `Update.encode` gave. There is no `start` if only a header was fetched."""

    @abstractmethod
    def send_sums(self, header: pb.SumsHeader, sums: Tensors) -> int: ...

    @abstractmethod
    def send_evaluation(self, request: pb.SubmitEvaluationRequest, sums: Tensors) -> int: ...

    @abstractmethod
    def close(self) -> None:
        """Ends what is under way, and frees what it keeps in memory."""

    def note_totals(self, totals: Totals) -> None:
        """Notes the totals that the site has fetched."""

    def note_config_read(self) -> None:
        """Notes that the program has read the config that it enrolled with."""

    def keep_to(self, members: Sequence[str]) -> None:
        """Notes that every round is of those members, who all take the same step."""

    def raising_failures(self) -> AbstractContextManager[None]:
        """Around a call that waits: raises what has gone wrong in the background."""
        return nullcontext()

    def wait(self, seconds: float) -> bool:
        """Waits for the work in the background, and says if there was any. Raises its failure."""
        return False

    def forget(self) -> None:
        """Deletes what the site has stored for a job that is over for it."""

    def _submit_sums(self, header: pb.SumsHeader, arrays: Iterable[Array]) -> int:
        submit = self._connection.aggregation.SubmitSums
        return self._connection.call(
            lambda: submit(upload(pb.SubmitSumsRequest, header, arrays))
        ).status

    def _submit_evaluation(self, request: pb.SubmitEvaluationRequest) -> int:
        submit = self._connection.aggregation.SubmitEvaluation
        return self._connection.call(lambda: submit(request)).status

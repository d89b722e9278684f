"""What a site needs of an aggregation. The other half is in `fedscaffold_service.aggregation`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from fedscaffold._contract.compression import Compression
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Receipt
from fedscaffold._contract.wire import ChunkReader
from fedscaffold.errors import FedScaffoldError
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import tensor_pb2

Start = TypeVar("Start")
"""What an aggregation keeps of a round's download, to make the upload from."""
ReadWeights = Callable[[Tensors], Tensors]
"""Given the tensors that have been read, it reads the others and gives the whole model."""
Send = Callable[[Callable[[], Iterator[Array]]], Receipt]
"""Sends the header, and the arrays that its argument makes anew for each try."""


class WrongResult(FedScaffoldError):
    """A download did not give the service's model. The next one will not rely on what was kept."""


class Aggregation(Protocol[Start]):
    """The site's half of one way to carry updates, sums at enrollment and evaluations' sums."""

    def describe(self, request: pb.FetchRoundRequest) -> None:
        """Adds to the request what the service must know to make this site's download."""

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

    def send_update(
        self, header: pb.UpdateHeader, arrays: Sequence[Array], start: Start | None, send: Send
    ) -> Receipt:
        """Sends what `Update.encode` gave. There is no `start` if only a header was fetched."""

    def encode_sums(self, sums: Tensors) -> Iterable[Array]:
        """The upload of the sums at enrollment."""

    def encode_evaluation_sums(self, sums: Tensors) -> list[tensor_pb2.SumValues]:
        """The sums as they go with an evaluation."""

    def close(self) -> None:
        """Frees what it keeps between rounds."""

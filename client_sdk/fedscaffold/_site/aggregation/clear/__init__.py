"""The aggregation in which the service reads each contribution, and keeps the site's variate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedscaffold._contract.arrays import zeros_for
from fedscaffold._contract.compression import Compression
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.records import Receipt
from fedscaffold._contract.sums import sums_to_proto
from fedscaffold._contract.wire import ChunkReader
from fedscaffold._site.aggregation.clear.compressor import Compressor
from fedscaffold._site.aggregation.clear.holdings import Holdings
from fedscaffold._site.aggregation.clear.next_variate import NextVariate
from fedscaffold._site.aggregation.interface import ReadWeights, Send
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import tensor_pb2


@dataclass(frozen=True)
class _Start:
    compressor: Compressor | None = None
    """Set if the update is to be compressed."""
    next_variate: NextVariate | None = None
    """Set if the site keeps its variate, to spare the download."""


class Clear:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._holdings = Holdings(manifest)

    def describe(self, request: pb.FetchRoundRequest) -> None:
        request.holdings.CopyFrom(self._holdings.to_proto())

    def read_download(
        self,
        header: pb.RoundHeader,
        reader: ChunkReader,
        read_weights: ReadWeights,
        compression: Compression | None,
    ) -> tuple[Tensors, Tensors, _Start | None]:
        manifest, changes = self._manifest, header.changes if header.HasField("changes") else None
        x = {} if changes is None else self._holdings.read_trainable(reader, changes)
        weights = read_weights(x)
        if header.task != pb.TASK_TRAIN:
            return weights, {}, None
        next_variate = compressor = None
        if not header.corrected:
            sent = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in manifest.trainable}
        elif changes is None:
            sent = reader.read(manifest.variates)
        else:
            sent, next_variate = self._holdings.read_correction(reader, changes, x)
        correction = {
            s.name: sent[s.name] if s.name in sent else zeros_for(s) for s in manifest.trainable
        }
        if compression:
            x = x or {name: weights[name].copy() for name in correction}
            compressor = Compressor(compression, manifest, x, correction)
        return weights, correction, _Start(compressor, next_variate)

    def send_update(
        self, header: pb.UpdateHeader, arrays: Sequence[Array], start: _Start | None, send: Send
    ) -> Receipt:
        start = start or _Start()
        compressed = start.compressor and start.compressor.compressed(header, arrays)
        next_variate = start.next_variate

        def payload() -> Iterator[Array]:
            pieces = compressed() if compressed else iter(arrays)
            return next_variate.worked_out_from(header, pieces) if next_variate else pieces

        receipt = send(payload)
        if next_variate and receipt.status != "stale":
            next_variate.keep()
        return receipt

    def encode_sums(self, sums: Tensors) -> Iterable[Array]:
        return sums.values()

    def encode_evaluation_sums(self, sums: Tensors) -> list[tensor_pb2.SumValues]:
        return sums_to_proto(sums)

    def close(self) -> None:
        self._holdings.clear()

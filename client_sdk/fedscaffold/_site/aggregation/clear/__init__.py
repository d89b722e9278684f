"""The aggregation in which the service reads each contribution, and keeps the site's variate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.arrays import zeros_for
from fedscaffold._contract.compression import Compression, slices
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.sums import sums_to_proto
from fedscaffold._contract.wire import CacheDigest, ChunkReader
from fedscaffold._site.aggregation.clear.compressor import Compressor
from fedscaffold._site.aggregation.clear.next_variate import NextVariate, Packed
from fedscaffold._site.aggregation.held_model import HeldModel, read_int8, unpacked
from fedscaffold._site.aggregation.interface import Aggregation, ReadWeights
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.lanes import Link
from fedscaffold.v1 import aggregation_pb2 as pb


@dataclass(frozen=True)
class _Start:
    compressor: Compressor | None = None
    """Set if the update is to be compressed."""
    next_variate: NextVariate | None = None
    """Set if the site keeps its variate, to spare the download."""


class Clear(Aggregation[_Start]):
    def __init__(self, connection: Connection, link: Link, manifest: Manifest) -> None:
        super().__init__(connection, link, manifest)
        self._model = HeldModel(manifest)
        self._variates: dict[bytes, Tensors] = {}
        """A cache like the model's. Only the next download says if an update counted."""

    def describe(self, request: pb.FetchRoundRequest) -> None:
        request.holdings.CopyFrom(pb.Holdings(model=self._model.digest, variates=self._variates))

    def read_download(
        self,
        header: pb.RoundHeader,
        reader: ChunkReader,
        read_weights: ReadWeights,
        compression: Compression | None,
    ) -> tuple[Tensors, Tensors, _Start | None]:
        manifest, changes = self._manifest, header.changes if header.HasField("changes") else None
        x = {} if changes is None else self._model.read_trainable(reader, changes)
        self._variates = {
            d: v for d, v in self._variates.items() if d == header.changes.held_variate
        }
        weights = read_weights(x)
        if header.task != pb.TASK_TRAIN:
            return weights, {}, None
        next_variate = compressor = None
        if not header.corrected:
            sent = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in manifest.trainable}
        elif changes is None:
            sent = reader.read(manifest.variates)
        else:
            sent, next_variate = self._read_correction(reader, changes, x)
        correction = {
            s.name: sent[s.name] if s.name in sent else zeros_for(s) for s in manifest.trainable
        }
        if compression:
            x = x or {name: weights[name].copy() for name in correction}
            compressor = Compressor(compression, manifest, x, correction)
        return weights, correction, _Start(compressor, next_variate)

    def send_update(
        self, header: pb.UpdateHeader, arrays: Sequence[Array], start: _Start | None, lanes: int
    ) -> int:
        start = start or _Start()
        compressed = start.compressor and start.compressor.compressed(header, arrays)
        next_variate = start.next_variate

        def payload() -> Iterator[Array]:
            pieces = compressed() if compressed else iter(arrays)
            return next_variate.worked_out_from(header, pieces) if next_variate else pieces

        nbytes = sum(array.nbytes for array in arrays)
        reply = self._connection.call(lambda: self._link.submit(header, payload(), nbytes, lanes))
        if next_variate and reply.status != pb.RECEIPT_STATUS_STALE:
            next_variate.keep()
        return reply.status

    def send_sums(self, header: pb.SumsHeader, sums: Tensors) -> int:
        return self._submit_sums(header, sums.values())

    def send_evaluation(self, request: pb.SubmitEvaluationRequest, sums: Tensors) -> int:
        request.sums.extend(sums_to_proto(sums))
        return self._submit_evaluation(request)

    def close(self) -> None:
        self._model.clear()
        self._variates = {}

    def _read_correction(
        self, reader: ChunkReader, changes: pb.Changes, x: Tensors
    ) -> tuple[Tensors, NextVariate]:
        """The correction of each corrected tensor. `x` is what `read_trainable` gave."""
        specs = self._manifest.variates
        if changes.held_variate:
            c_i = self._variates[changes.held_variate]
        elif changes.zero_variate:
            c_i = {spec.name: zeros_for(spec) for spec in specs}
        else:
            c_i = reader.read(specs)
            self._keep_variate(CacheDigest(c_i.values()).value, c_i)
        c: Packed = {}
        correction = {spec.name: np.empty(spec.shape, spec.dtype) for spec in specs}
        for spec in specs:
            own, made = c_i[spec.name].reshape(-1), correction[spec.name].reshape(-1)
            for part in slices(spec.size):
                packed = c[spec.name, part.start] = read_int8(reader, part)
                made[part] = equations.correction(unpacked("int8", packed, spec, part), own[part])
        return correction, NextVariate(self._manifest, x, c, c_i, self._keep_variate)

    def _keep_variate(self, digest: bytes, variate: Tensors) -> None:
        self._variates[digest] = variate

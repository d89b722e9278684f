"""What a site keeps between the rounds of a job with `download_compression`.

It is only a cache. Each part is known by the digest of its own bytes, so one that is old or wrong
is downloaded again, and never trained with. `Changes` in aggregation.proto gives the layout.
"""

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.arrays import zeros_for
from fedscaffold._contract.compression import compressed_bytes, slices
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.wire import CacheDigest, ChunkReader
from fedscaffold._site.aggregation.clear.next_variate import NextVariate, Packed, unpacked
from fedscaffold._site.aggregation.interface import WrongResult
from fedscaffold.v1 import aggregation_pb2 as pb


class Holdings:
    """A site's copy of the model and of its own variate."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._dtypes = {spec.name: spec.dtype for spec in manifest.tensors}
        self._model: Tensors = {}
        self._model_digest = b""
        self._variates: dict[bytes, Tensors] = {}

    def to_proto(self) -> pb.Holdings:
        return pb.Holdings(model=self._model_digest, variates=list(self._variates))

    def clear(self) -> None:
        self._model, self._model_digest, self._variates = {}, b"", {}

    def read_trainable(self, reader: ChunkReader, changes: pb.Changes) -> Tensors:
        """The trainable weights, in their own dtypes. The caller must not change them."""
        self._variates = {d: c_i for d, c_i in self._variates.items() if d == changes.held_variate}
        if changes.HasField("steps"):
            self._take_steps(reader, changes)
        else:
            self._model, self._model_digest = {}, b""
            self._model = reader.read(self._manifest.trainable)
            self._model_digest = CacheDigest(self._model.values()).value
        return {name: x.astype(self._dtypes[name], copy=False) for name, x in self._model.items()}

    def read_correction(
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
            self.keep_variate(CacheDigest(c_i.values()).value, c_i)
        c: Packed = {}
        correction = {spec.name: np.empty(spec.shape, spec.dtype) for spec in specs}
        for spec in specs:
            own, made = c_i[spec.name].reshape(-1), correction[spec.name].reshape(-1)
            for part in slices(spec.size):
                packed = c[spec.name, part.start] = _read_int8(reader, part)
                made[part] = equations.correction(unpacked("int8", packed, spec, part), own[part])
        return correction, NextVariate(self._manifest, x, c, c_i, self.keep_variate)

    def keep_variate(self, digest: bytes, variate: Tensors) -> None:
        """Keeps it beside the one before: only the next download says if an update counted."""
        self._variates[digest] = variate

    def _take_steps(self, reader: ChunkReader, changes: pb.Changes) -> None:
        """Applies the steps. A broken download leaves the old model, for the next try to use."""
        specs, dtypes, x = self._manifest.trainable, self._dtypes, self._model
        if changes.steps:
            new = {spec.name: np.empty(spec.shape, spec.dtype) for spec in specs}
            for _ in range(changes.steps):
                for spec in specs:
                    before, after = x[spec.name].reshape(-1), new[spec.name].reshape(-1)
                    for part in slices(spec.size):
                        step = unpacked("int8", _read_int8(reader, part), spec, part)
                        after[part] = equations.after_step(before[part], step, dtypes[spec.name])
                x = new
        if CacheDigest(x.values()).value != changes.model:
            self._model, self._model_digest = {}, b""
            raise WrongResult("the steps gave this site other weights than the service has")
        self._model, self._model_digest = x, changes.model


def _read_int8(reader: ChunkReader, part: slice) -> Array:
    size = compressed_bytes("int8", [part.stop - part.start])
    return reader.read_array((size,), np.dtype(np.int8))

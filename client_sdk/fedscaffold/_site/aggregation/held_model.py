"""The copy of the model that a site keeps between the rounds of a job with `download_compression`.

It is only a cache. It is known by the digest of its own bytes, so one that is old or wrong is
downloaded again, and never trained with. `Changes` in aggregation.proto gives the layout.
"""

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.compression import Compression, compressed_bytes, decompress, slices
from fedscaffold._contract.manifest import Array, Manifest, Tensors, TensorSpec, wide_dtype
from fedscaffold._contract.wire import CacheDigest, ChunkReader, raw_bytes
from fedscaffold.errors import FedScaffoldError
from fedscaffold.v1 import aggregation_pb2 as pb


class WrongResult(FedScaffoldError):
    """A download did not give the service's model. The next one will not rely on what was kept."""


class HeldModel:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._dtypes = {spec.name: spec.dtype for spec in manifest.tensors}
        self._model: Tensors = {}
        self.digest = b""

    def clear(self) -> None:
        self._model, self.digest = {}, b""

    def read_trainable(self, reader: ChunkReader, changes: pb.Changes) -> Tensors:
        """The trainable weights, in their own dtypes. The caller must not change them."""
        if changes.HasField("steps"):
            self._take_steps(reader, changes)
        else:
            self.clear()
            self._model = reader.read(self._manifest.trainable)
            self.digest = CacheDigest(self._model.values()).value
        return {name: x.astype(self._dtypes[name], copy=False) for name, x in self._model.items()}

    def _take_steps(self, reader: ChunkReader, changes: pb.Changes) -> None:
        """Applies the steps. A broken download leaves the old model, for the next try to use."""
        specs, dtypes, x = self._manifest.trainable, self._dtypes, self._model
        if changes.steps:
            new = {spec.name: np.empty(spec.shape, spec.dtype) for spec in specs}
            for _ in range(changes.steps):
                for spec in specs:
                    before, after = x[spec.name].reshape(-1), new[spec.name].reshape(-1)
                    for part in slices(spec.size):
                        step = unpacked("int8", read_int8(reader, part), spec, part)
                        after[part] = equations.after_step(before[part], step, dtypes[spec.name])
                x = new
        if CacheDigest(x.values()).value != changes.model:
            self.clear()
            raise WrongResult("the steps gave this site other weights than the service has")
        self._model, self.digest = x, changes.model


def read_int8(reader: ChunkReader, part: slice) -> Array:
    size = compressed_bytes("int8", [part.stop - part.start])
    return reader.read_array((size,), np.dtype(np.int8))


def unpacked(compression: Compression, data: Array, spec: TensorSpec, part: slice) -> Array:
    size = part.stop - part.start
    return decompress(compression, raw_bytes(data), [size], wide_dtype(spec.dtype))

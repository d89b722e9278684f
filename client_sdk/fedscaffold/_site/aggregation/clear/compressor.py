"""What a round started from, against which its update is compressed."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.compression import COMPRESSION_CODES, Compression, compress, slices
from fedscaffold._contract.manifest import Array, Manifest, Tensors, wide_dtype
from fedscaffold._contract.wire import raw_bytes
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2


class Compressor:
    """The encoder of one round's update. `weights` are copies of the trainable ones."""

    def __init__(
        self, compression: Compression, manifest: Manifest, weights: Tensors, correction: Tensors
    ) -> None:
        self._compression, self._manifest = compression, manifest
        self._weights = weights
        self._correction = {spec.name: correction[spec.name] for spec in manifest.variates}
        self._checksums = {name: _checksum(array) for name, array in self._correction.items()}

    def compressed(
        self, header: aggregation_pb2.UpdateHeader, arrays: Sequence[Array]
    ) -> Callable[[], Iterator[Array]]:
        """Marks `header`. Each call of the result makes the same bytes of `arrays`, to be sent."""
        manifest = self._manifest
        header.compression = COMPRESSION_CODES[self._compression]
        count, adds_correction = len(manifest.uploaded), header.HasField("variate")
        for name, array in self._correction.items() if adds_correction else ():
            if _checksum(array) != self._checksums[name]:
                raise InvalidUpdate(
                    f"the correction of tensor {quoted(name)} was changed in place; "
                    "a compressed variate needs it as it came"
                )

        # From the system: sites that share a seed would round alike, and errors would add up.
        seed = np.random.SeedSequence()

        def payload() -> Iterator[Array]:
            random = np.random.default_rng(seed)
            for spec, y in zip(manifest.uploaded, arrays[:count], strict=True):
                x = self._weights.get(spec.name)
                yield from [y] if x is None else self._pieces(y, np.subtract, x, random)
            for spec, variate in zip(manifest.variates, arrays[count:], strict=False):
                addend = self._correction[spec.name] if adds_correction else None
                yield from self._pieces(variate, np.add, addend, random)

        return payload

    def _pieces(
        self, values: Array, combine: np.ufunc, other: Array | None, random: np.random.Generator
    ) -> Iterator[Array]:
        flat, dtype = values.reshape(-1), wide_dtype(values.dtype.newbyteorder("="))
        for part in slices(flat.size):
            piece = flat[part].astype(dtype)
            if other is not None:
                with np.errstate(all="ignore"):
                    combine(piece, other.reshape(-1)[part], out=piece)
            yield compress(self._compression, piece, random)


def _checksum(array: Array) -> int:
    return xxh3_64_intdigest(raw_bytes(array))

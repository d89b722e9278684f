"""Works out c_i⁺ from an update as it is sent, to the same bits as the service does."""

from collections.abc import Callable, Iterable, Iterator
from itertools import cycle

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.compression import COMPRESSIONS, Compression, decompress, slices
from fedscaffold._contract.manifest import Array, Manifest, Tensors, TensorSpec, wide_dtype
from fedscaffold._contract.wire import CacheDigest, raw_bytes
from fedscaffold.v1 import aggregation_pb2 as pb

Packed = dict[tuple[str, int], Array]
"""The int8 bytes of each slice, by its tensor and its first element."""


def unpacked(compression: Compression, data: Array, spec: TensorSpec, part: slice) -> Array:
    size = part.stop - part.start
    return decompress(compression, raw_bytes(data), [size], wide_dtype(spec.dtype))


class NextVariate:
    """The site's next variate, from the `x`, `c` and `c_i` that its round started with."""

    def __init__(
        self,
        manifest: Manifest,
        x: Tensors,
        c: Packed,
        c_i: Tensors,
        keep: Callable[[bytes, Tensors], None],
    ) -> None:
        self._manifest, self._x, self._c, self._c_i, self._keep = manifest, x, c, c_i, keep
        self._result: tuple[bytes, Tensors] | None = None
        self._is_kept = False

    def worked_out_from(self, header: pb.UpdateHeader, payload: Iterable[Array]) -> Iterator[Array]:
        """Passes on the update's bytes, so that the arithmetic runs while they travel.

        `payload` has each tensor whole or, if it is compressed, in its `slices`.
        """
        manifest, pieces, digest = self._manifest, iter(payload), CacheDigest()
        compression, form = COMPRESSIONS[header.compression], header.WhichOneof("form")
        names = (spec.name for spec in manifest.trainable)
        lr_sums = dict(zip(names, cycle(header.lr_sum.values)))
        untrained = {manifest.trainable[place].name for place in header.untrained}
        new = {spec.name: np.empty(spec.shape, spec.dtype) for spec in manifest.variates}
        sections = [(spec, form == "lr_sum" and spec.name in new) for spec in manifest.uploaded]
        if form in ("variate", "variate_delta"):
            sections += [(spec, True) for spec in manifest.variates]
        for spec, gives_variate in sections:
            is_sliced = compression is not None and spec.kind == "trainable"
            whole = None if is_sliced else next(pieces).reshape(-1)
            for part in slices(spec.size):
                piece = next(pieces) if whole is None else whole[part]
                yield piece
                if gives_variate:
                    made = new[spec.name].reshape(-1)[part]
                    if spec.name in untrained:
                        made[:] = self._c_in(spec, part)
                    else:
                        with np.errstate(all="ignore"):  # the service refuses what is not finite
                            made[:] = self._made_from(piece, spec, part, header, lr_sums)
                    digest.add(made)
        self._result = digest.value, new

    def keep(self) -> None:
        """Keeps the result, once the service has an update. Both ignore any later one."""
        if self._result is not None and not self._is_kept:
            self._keep(*self._result)
        self._result, self._is_kept = None, True

    def _c_in(self, spec: TensorSpec, part: slice) -> Array:
        return unpacked("int8", self._c[spec.name, part.start], spec, part)

    def _made_from(
        self,
        piece: Array,
        spec: TensorSpec,
        part: slice,
        header: pb.UpdateHeader,
        lr_sums: dict[str, float],
    ) -> Array:
        compression = COMPRESSIONS[header.compression]
        sent = unpacked(compression, piece, spec, part) if compression else piece
        c_i = self._c_i[spec.name].reshape(-1)[part]
        if header.HasField("variate_delta"):
            return equations.variate_from_delta(sent, c_i)
        if header.HasField("variate") and not compression:
            return sent
        c = self._c_in(spec, part)
        if header.HasField("variate"):
            return equations.variate_from_corrected(sent, c, c_i)
        if not compression:
            sent = equations.step_between(self._x[spec.name].reshape(-1)[part], sent)
        return equations.variate_from_step(sent, lr_sums[spec.name], c, c_i)

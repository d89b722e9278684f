"""Works out c_i⁺ from an update as it is sent, to the same bits as the service does."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fedscaffold._contract.compression import slices
from fedscaffold._contract.encoding import Encoding
from fedscaffold._contract.manifest import Array, Manifest, Tensors, TensorSpec
from fedscaffold._contract.wire import CacheDigest
from fedscaffold._site.aggregation.held_model import unpacked
from fedscaffold.v1 import aggregation_pb2 as pb

Packed = dict[tuple[str, int], Array]
"""The int8 bytes of each slice, by its tensor and its first element."""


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
        encoding = Encoding.of(header, manifest)
        places = {spec.name: place for place, spec in enumerate(manifest.trainable)}
        new = {spec.name: np.empty(spec.shape, spec.dtype) for spec in manifest.variates}
        sections = [
            (spec, encoding.form == "lr_sum" and spec.name in new) for spec in manifest.uploaded
        ]
        if encoding.sends_variate:
            sections += [(spec, True) for spec in manifest.variates]
        for spec, gives_variate in sections:
            is_sliced = encoding.compression is not None and spec.kind == "trainable"
            whole = None if is_sliced else next(pieces).reshape(-1)
            for part in slices(spec.size):
                piece = next(pieces) if whole is None else whole[part]
                yield piece
                if gives_variate:
                    made = new[spec.name].reshape(-1)[part]
                    with np.errstate(all="ignore"):  # the service refuses what is not finite
                        made[:] = self._made_from(piece, spec, part, encoding, places[spec.name])
                    digest.add(made)
        self._result = digest.value, new

    def keep(self) -> None:
        """Keeps the result, once the service has an update. Both ignore any later one."""
        if self._result is not None and not self._is_kept:
            self._keep(*self._result)
        self._result, self._is_kept = None, True

    def _made_from(
        self, piece: Array, spec: TensorSpec, part: slice, encoding: Encoding, place: int
    ) -> Array:
        compression, lr_sum = encoding.compression, 0.0
        values = unpacked(compression, piece, spec, part) if compression else piece
        if encoding.form == "lr_sum":
            values = encoding.step(values, self._x[spec.name].reshape(-1)[part])
            lr_sum = encoding.lr_sums[place % len(encoding.lr_sums)]
        return encoding.next_variate(
            values,
            lambda: unpacked("int8", self._c[spec.name, part.start], spec, part),
            lambda: self._c_i[spec.name].reshape(-1)[part],
            lr_sum=lr_sum,
            untrained=True if place in encoding.untrained else None,
        )

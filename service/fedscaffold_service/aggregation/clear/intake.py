"""Takes in an update: checks it, works out the member's new variate, and writes both."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.compression import compressed_bytes, decompress
from fedscaffold._contract.encoding import Encoding
from fedscaffold._contract.manifest import Array
from fedscaffold._contract.wire import CacheDigest
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation.interface import UpdateTerms, check_norms
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.algorithms.algorithm import LARGEST_ROUNDED
from fedscaffold_service.rules.records import StoredUpdate
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.layout import Block, Layout
from fedscaffold_service.tensors.stored import StoredTensors
from fedscaffold_service.tensors.upload import Data, Diverged, Part, Upload


def take_update(
    stored: StoredTensors, layout: Layout, header: pb.UpdateHeader
) -> Callable[[UpdateTerms, Lease], "Intake"]:
    return partial(Intake, stored, layout, Encoding.of(header, layout.manifest))


class Intake(Upload[StoredUpdate]):
    refusal = InvalidUpdate

    def __init__(
        self,
        stored: StoredTensors,
        layout: Layout,
        encoding: Encoding,
        expected: UpdateTerms,
        lease: Lease,
    ) -> None:
        self._stored, self._expected, self._encoding = stored, expected, encoding
        self._keeps_variate = expected.algorithm.keeps_variates
        if self._keeps_variate and encoding.form is None and layout.manifest.variates:
            raise InvalidUpdate("give exactly one of lr_sum, variate and variate_delta, not none")
        self._lr_sums = np.array(encoding.lr_sums)
        self._is_untrained = np.zeros(len(layout.manifest.trainable), bool)
        if encoding.untrained:
            self._is_untrained[list(encoding.untrained)] = True
        self._weights, self._variate = lease.new_blob(), lease.new_blob()
        self._left_out = bytearray()
        self._is_rounded = expected.start.rounding is not None
        self._variate_digest = CacheDigest()
        self._step_squares = self._variate_squares = self._variate_magnitude = 0.0
        parts = list(self._plan(layout))
        super().__init__(sum(size for size, _ in parts), iter(parts))

    def _plan(self, layout: Layout) -> Iterator[Part]:
        for block in layout.uploaded:
            if block.kind == "trainable":
                yield self._wire_bytes(block, block.dtype), partial(self._take_weights, block)
            else:
                yield block.nbytes, partial(self._take_buffer, block)
        if self._encoding.sends_variate:
            for block in layout.corrected:
                size = self._wire_bytes(block, block.stored_dtype)
                yield size, partial(self._take_variate, block)

    def _take_buffer(self, block: Block, data: Data) -> None:
        values = np.frombuffer(data, block.dtype)
        self._check_values(values, block)
        self._weights.append(values)
        self._left_out.append(False)

    def _take_weights(self, block: Block, data: Data) -> None:
        received = self._decode(block, data, block.dtype)
        x = self._stored.weights(self._expected.start.model, block)
        step = self._encoding.step(received, x)
        max_x = block.magnitudes(x)
        self._check_step(block, received, step, x, float(max_x.max()))
        if (untrained := self._untrained_in(block)) is not None:
            self._refuse_if(
                untrained & (step != 0), block, "tensor", "is untrained, but has changed"
            )
        recoverable = False
        if self._keeps_variate and block.is_corrected and self._encoding.form == "lr_sum":
            recoverable = self._derive_variate(block, step, max_x)
        if not recoverable:
            self._weights.append(received)
        self._left_out.append(recoverable)

    def _check_step(
        self, block: Block, received: Array, step: Array, x: Array, most: float
    ) -> None:
        squares = equations.squared_norm(step)
        self._step_squares += squares
        if not math.isfinite(self._step_squares):
            self._check_values(received, block)
            largest = np.abs(step) == equations.magnitude(step)
            self._refuse_if(largest, block, "tensor", "has moved too far to measure")
        rate = self._expected.server_learning_rate
        if self._is_rounded and rate * math.sqrt(squares) > LARGEST_ROUNDED:
            too_far = np.abs(step, dtype=np.float64) > LARGEST_ROUNDED / rate
            self._refuse_if(too_far, block, "tensor", "has moved too far for download_compression")
        if most + rate * math.sqrt(squares) > block.largest:
            result = mathematics.server_step(x, step.astype(np.float64), rate).astype(block.dtype)
            problem = f"would overflow {block.dtype} at server_learning_rate {rate:g}"
            self._refuse_if(~np.isfinite(result), block, "tensor", problem)

    def _derive_variate(self, block: Block, step: Array, max_x: Array) -> bool:
        """Works out the new variate. Returns whether the close can get the step back from it."""
        lr_sums = block.of_tensors(self._lr_sums)
        lr_sum = block.spread(lr_sums)
        if not lr_sums.all():
            moved = (step != 0) & (np.asarray(lr_sum) == 0)
            if moved.any():
                name = quoted(block.name_at(moved))
                raise InvalidUpdate(f"tensor {name} has changed, but its lr_sum is zero")
        c, c_i = self._c(block), self._c_i(block)
        variate = self._encoding.next_variate(step, lambda: c, lambda: c_i, lr_sum=lr_sum)
        self._keep_variate(block, variate)
        return mathematics.step_is_recoverable(
            lr_sums, block.magnitudes(c_i), block.magnitudes(c), max_x, block.stored_dtype
        )

    def _take_variate(self, block: Block, data: Data) -> None:
        if not self._keeps_variate:
            return
        variate = self._encoding.next_variate(
            self._decode(block, data, block.stored_dtype),
            partial(self._c, block),
            partial(self._c_i, block),
            untrained=self._untrained_in(block),
        )
        self._keep_variate(block, variate)

    def _untrained_in(self, block: Block) -> Array | None:
        """Whether each element is untrained, or None if none is."""
        if not self._encoding.untrained:
            return None
        untrained = self._is_untrained[block.trainable_numbers]
        return np.repeat(untrained, block.sizes) if untrained.any() else None

    def _took_no_step(self) -> bool:
        """An update that changes no weight may still come from steps, if it gives a variate."""
        if self._step_squares or not self._is_untrained.size:
            return False
        if self._encoding.form == "lr_sum":
            return not any(self._encoding.lr_sums)
        return self._encoding.form is None or bool(self._is_untrained.all())

    def _keep_variate(self, block: Block, variate: Array) -> None:
        magnitude = self._checked_magnitude(variate, block, self._is_rounded)
        self._variate_magnitude = max(self._variate_magnitude, magnitude)
        if self._expected.options.max_variate_norm is not None:
            self._variate_squares += equations.squared_norm(variate)
        if self._is_rounded:
            self._variate_digest.add(variate)
        self._variate.append(variate)

    def _commit(self) -> StoredUpdate:
        norm = math.sqrt(self._step_squares)
        check_norms(norm, math.sqrt(self._variate_squares), self._expected.options)
        recovered = any(self._left_out)
        return StoredUpdate(
            norm=norm,
            took_no_step=self._took_no_step(),
            bytes_up=self.nbytes,
            variate=self._variate.commit(),
            variate_magnitude=self._variate_magnitude,
            variate_digest=self._variate_digest.value if self._is_rounded else b"",
            weights=self._weights.commit(),
            holds_steps=self._encoding.compression is not None,
            left_out=bytes(self._left_out) if recovered else b"",
            lr_sums=self._encoding.lr_sums if recovered else (),
        )

    def _bad_values(self, message: str) -> Exception:
        return Diverged(message)

    def _c(self, block: Block) -> Array:
        start = self._expected.start
        return self._stored.round_variate(start.c, start.rounding, block)

    def _c_i(self, block: Block) -> Array:
        return self._stored.variate(self._expected.start.c_i, block)

    def _wire_bytes(self, block: Block, dtype: np.dtype[Any]) -> int:
        if compression := self._encoding.compression:
            return compressed_bytes(compression, block.sizes)
        return block.size * dtype.itemsize

    def _decode(self, block: Block, data: Data, dtype: np.dtype[Any]) -> Array:
        if compression := self._encoding.compression:
            return decompress(compression, data, block.sizes, block.stored_dtype)
        return np.frombuffer(data, dtype)

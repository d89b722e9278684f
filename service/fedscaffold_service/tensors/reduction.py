"""The server's step of a close, for one block. Blocks are independent, so they can run anywhere."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.compression import decompress
from fedscaffold._contract.manifest import Array
from fedscaffold._contract.wire import CacheDigest
from fedscaffold.errors import JobFailed
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.algorithms.algorithm import Rounding
from fedscaffold_service.algorithms.arrays import MODEL, STEP, VARIATE_SUM, Kept, KeptArray
from fedscaffold_service.rules.closing import Plan, Reduced
from fedscaffold_service.rules.records import Blob, OpenRound
from fedscaffold_service.tensors.layout import Block, Layout
from fedscaffold_service.tensors.stored import StoredTensors


@dataclass(frozen=True)
class SummedBlock:
    """All that the server's step sees of a round's updates."""

    mean: Array | None
    """Weighted: of y − x in float64 for trainable tensors, and of the values for buffers."""
    variate_sum: Array | None
    """The new sum of the variates, if it changes and covers this block."""
    squared_drifts: Array | None


class RoundSum(Protocol):
    """A round's sum over the members, as its aggregation gives it. It is picklable."""

    changes_variate_sum: bool
    drifting: list[str]
    """The members that `squared_drifts` are for."""

    def of_block(self, number: int, block: Block, x: Array | None) -> SummedBlock:
        """Without `x` it gives no `mean`. With it, `number` counts the uploaded blocks."""


@dataclass(frozen=True)
class ReducedBlock:
    frames: dict[str, Array]
    """For each of the outputs that covers this block, by name."""
    squared_drifts: Array | None = None
    """For each counted member."""


class Reduction:
    """A picklable close. `reduce(n)`, for each n below `count`, gives frames of the `outputs`."""

    def __init__(self, stored: StoredTensors, layout: Layout, plan: Plan, summed: RoundSum) -> None:
        self.stored, self.plan, self.summed = stored, plan, summed
        self.rounding = plan.algorithm.rounding(plan.round.number) if plan.round else None
        self.outputs: list[KeptArray] = []
        if plan.round is not None and plan.round.number > 0:
            self.outputs += [MODEL, *plan.algorithm.keeps, *([STEP] if self.rounding else [])]
        if summed.changes_variate_sum:
            self.outputs.append(VARIATE_SUM)
        self.blocks = layout.uploaded if MODEL in self.outputs else layout.corrected
        self.count = len(self.blocks) if self.outputs else 0

    def drifts(self, squared_drifts: Iterable[Array | None]) -> dict[str, float]:
        """Each member's drift. `squared_drifts` come by block, since the order of a sum matters."""
        names = self.summed.drifting
        squares = sum((each for each in squared_drifts if each is not None), np.zeros(len(names)))
        return dict(zip(names, np.sqrt(squares).tolist(), strict=True))

    def reduce(self, number: int) -> ReducedBlock:
        with np.errstate(over="ignore", invalid="ignore"):
            return _BlockReduction(self, number).run()

    def with_digests(self, reduced: Reduced) -> Reduced:
        """Adds the models' digests, which run through the blocks in order and so come last."""
        if STEP.name not in reduced.blobs:
            return reduced
        before = self.plan.model_digest or self._digest(self.plan.model)
        return replace(reduced, digests=(before, self._digest(reduced.blobs[MODEL.name])))

    def _digest(self, model: Blob | None) -> bytes:
        blocks = (block for block in self.blocks if block.kind == "trainable")
        return CacheDigest(self.stored.weights(model, block) for block in blocks).value


class _BlockReduction:
    def __init__(self, reduction: Reduction, number: int) -> None:
        self._reduction, self._number = reduction, number
        self._stored, self._plan = reduction.stored, reduction.plan
        self._block = reduction.blocks[number]

    def run(self) -> ReducedBlock:
        opened, x, frames = self._plan.round, None, {}
        if MODEL in self._reduction.outputs:
            x = self._stored.weights(self._plan.model, self._block)
        summed = self._reduction.summed.of_block(self._number, self._block, x)
        if opened is not None and x is not None and summed.mean is not None:
            frames = self._new_model(opened, x, summed.mean)
        if summed.variate_sum is not None:
            frames[VARIATE_SUM.name] = summed.variate_sum
        return ReducedBlock(frames, summed.squared_drifts)

    def _new_model(self, opened: OpenRound, x: Array, mean: Array) -> dict[str, Array]:
        """The model, and the arrays that the algorithm keeps beside it."""
        block, plan = self._block, self._plan
        arrays = [array for array in plan.algorithm.keeps if array.extent in block.offsets]
        kept = {
            array.name: self._stored.read(plan.arrays[array.name], array.extent, block)
            for array in arrays
            if array.name in plan.arrays
        }
        made: Kept = {}
        frames = {}
        if block.kind == "buffer":
            new_x = mean
        else:
            moved, made = self._server_step(opened, x, mean, kept)
            if rounding := self._reduction.rounding:
                new_x, frames[STEP.name] = self._rounded_step(rounding, x, moved)
            else:
                new_x = moved.astype(block.stored_dtype)
        made = {**made, **plan.algorithm.follow(x, new_x, kept)}
        frames |= {a.name: made[a.name].astype(block.dtype_in(a.extent)) for a in arrays}
        for array in arrays:
            self._check_in_range(np.isfinite(frames[array.name]), array)
        return {MODEL.name: new_x, **frames}

    def _server_step(self, opened: OpenRound, x: Array, d: Array, kept: Kept) -> tuple[Array, Kept]:
        block, optimizer = self._block, self._plan.algorithm.optimizer
        moved, made = optimizer.step(x, d, opened.server_learning_rate, kept)
        if optimizer.keeps:
            self._check_in_range(np.abs(moved) <= block.largest, MODEL)
        else:
            if opened.server_learning_rate > 1:  # the service cannot check a masked update for it
                self._check_in_range(np.abs(moved) * (1 - 2**-7) <= block.largest, MODEL)
            # Only rounding takes the mean of finite results out of range.
            moved.clip(-block.largest, block.largest, out=moved)
        return moved, made

    def _rounded_step(self, rounding: Rounding, x: Array, moved: Array) -> tuple[Array, Array]:
        """The new x, as a site works it out, and the bytes from which it does."""
        block = self._block
        exact = mathematics.difference(moved, x).astype(block.stored_dtype, copy=False)
        packed = rounding.step(exact, block.offsets["model"], block.sizes)
        step = decompress("int8", packed.data, block.sizes, block.stored_dtype)
        self._check_in_range(np.isfinite(step), STEP)
        return equations.after_step(x, step, block.dtype), packed

    def _check_in_range(self, fits: Array, array: KeptArray) -> None:
        if not fits.all():
            name = quoted(self._block.name_at(~fits))
            raise JobFailed(f"the server's step would overflow {array.holds} in tensor {name}")


def largest_change(stored: StoredTensors, layout: Layout, old: Blob | None, new: Blob) -> float:
    """The most that any trainable weight differs between two models."""
    changes = (
        equations.magnitude(
            mathematics.difference(stored.weights(new, block), stored.weights(old, block))
        )
        for block in layout.trainable
    )
    return max(changes, default=0.0)

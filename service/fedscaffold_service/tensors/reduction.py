"""The arithmetic of a close, for one block. Blocks are independent, so they can run anywhere."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.compression import decompress
from fedscaffold._contract.manifest import FLOATS, Array
from fedscaffold._contract.wire import CacheDigest
from fedscaffold.errors import CorruptData, JobFailed
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.algorithms.arrays import MODEL, STEP, VARIATE_SUM, Kept, KeptArray
from fedscaffold_service.algorithms.rounding import Rounding
from fedscaffold_service.rules.closing import Contribution, Plan, Reduced
from fedscaffold_service.rules.records import Blob, OpenRound, ServerVariate
from fedscaffold_service.store.frames import frame_bytes, read_frame
from fedscaffold_service.tensors.layout import Layout
from fedscaffold_service.tensors.stored import StoredTensors

# A block needs each new variate again for the drifts. Past this many it reads them again.
_REMEMBERED_VARIATES = 10

StepOf = Callable[[Contribution], Array]


@dataclass(frozen=True)
class ReducedBlock:
    frames: dict[str, Array]
    """For each of the outputs that covers this block, by name."""
    squared_drifts: Array | None = None
    """For each counted member."""


class Reduction:
    """A picklable close. `reduce(n)`, for each n below `count`, gives frames of the `outputs`."""

    def __init__(self, stored: StoredTensors, layout: Layout, plan: Plan) -> None:
        self.stored, self.plan = stored, plan
        self.rounding = plan.algorithm.rounding(plan.round.number) if plan.round else None
        self.outputs: list[KeptArray] = []
        if plan.round is not None and plan.round.number > 0:
            self.outputs += [MODEL, *plan.algorithm.keeps, *([STEP] if self.rounding else [])]
        if plan.addends or any(each.update.variate for each in plan.counted):
            self.outputs.append(VARIATE_SUM)
        self.blocks = layout.uploaded if MODEL in self.outputs else layout.corrected
        self.count = len(self.blocks) if self.outputs else 0
        shapes = {(c.update.holds_steps, c.update.left_out): c.update for c in plan.counted}
        self.offsets = {
            shape: np.cumsum([0, *(frame_bytes(*f) if f else 0 for f in layout.update_frames(u))])
            for shape, u in shapes.items()
        }

    def drifts(self, squared_drifts: Iterable[Array | None]) -> dict[str, float]:
        """Each member's drift. `squared_drifts` come by block, since the order of a sum matters."""
        names = [each.member for each in self.plan.counted if each.update.variate]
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
        self._weight = sum(each.weight for each in self._plan.counted)
        self._new_variates: dict[str, Array] = {}
        self._cached_variates: dict[Blob | None, Array] = {}
        """The variates of the member being summed, which its step and its addend both need."""
        self._has_variate_sum = VARIATE_SUM in reduction.outputs and self._block.is_corrected

    def run(self) -> ReducedBlock:
        opened, frames = self._plan.round, {}
        if opened is not None and MODEL in self._reduction.outputs:
            x = self._stored.weights(self._plan.model, self._block)
            is_buffer = self._block.kind == "buffer"
            steps, variate_sum = self._sums(None if is_buffer else self._step_of(opened, x))
            frames = self._new_model(opened, x, steps)
        else:
            _, variate_sum = self._sums(None)
        if not self._has_variate_sum:
            return ReducedBlock(frames)
        frames[VARIATE_SUM.name] = variate_sum
        return ReducedBlock(frames, self._squared_drifts(opened, variate_sum) if opened else None)

    def _sums(self, step_of: StepOf | None) -> tuple[Array, Array]:
        """The weighted sum of the steps and the new sum, from one pass over the members."""
        size = self._block.size
        steps, variate_sum = (
            np.zeros(size if step_of else 0),
            np.zeros(size if self._has_variate_sum else 0),
        )
        for each in self._plan.counted:
            if step_of:
                mathematics.add_weighted(steps, each.weight, step_of(each))
            if self._has_variate_sum:
                mathematics.add_weighted(variate_sum, each.weight, self._addend(each))
            self._cached_variates.clear()
        for weight, values in self._other_addends() if self._has_variate_sum else ():
            mathematics.add_weighted(variate_sum, weight, values)
        return steps, variate_sum

    def _step_of(self, opened: OpenRound, x: Array) -> StepOf:
        block, rounding = self._block, self._reduction.rounding
        c = cache(lambda: self._stored.round_variate(opened.variate, rounding, block))
        sent = cache(lambda: x.astype(block.dtype, copy=False).astype(np.float64))

        def step_of(each: Contribution) -> Array:
            update = each.update
            if update.left_out and update.left_out[self._number]:
                lr_sum = block.spread(block.of_tensors(np.array(update.lr_sums)))
                old = self._read_once(each, each.variate or opened.variate.initial)
                new = self._read_once(each, update.variate)
                return mathematics.step_from_variate(new, lr_sum, c(), old)
            uploaded = self._uploaded(each)
            return uploaded if update.holds_steps else mathematics.difference(uploaded, sent())

        return step_of

    def _addend(self, each: Contribution) -> Array:
        """A member that had the initial variate was not in the sum, so all of its new one is."""
        new = self._read_once(each, each.update.variate)
        if len(self._new_variates) < _REMEMBERED_VARIATES:
            self._new_variates[each.member] = new
        if self._plan.addends is not None or each.variate is None:
            return new
        return mathematics.difference(new, self._read_once(each, each.variate))

    def _read_once(self, each: Contribution, variate: Blob | None) -> Array:
        if variate not in self._cached_variates:
            self._cached_variates[variate] = self._variate(each.member, variate)
        return self._cached_variates[variate]

    def _other_addends(self) -> mathematics.Terms:
        """The old sum or, to sum it afresh, the variates that this round leaves as they are."""
        plan = self._plan
        if plan.addends is None:
            return [(1, self._stored.variate_sum(plan.variate_sum, self._block))]
        counted = {each.member for each in plan.counted}
        return ((w, self._variate(n, blob)) for n, w, blob in plan.addends if n not in counted)

    def _mean_buffer(self) -> Array:
        block = self._block
        terms = ((each.weight, self._uploaded(each)) for each in self._plan.counted)
        if block.dtype in FLOATS:
            return mathematics.bounded_mean(terms, self._weight, block.size).astype(block.dtype)
        return mathematics.exact_mean(terms, block.size, block.dtype)

    def _new_model(self, opened: OpenRound, x: Array, steps: Array) -> dict[str, Array]:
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
            new_x = self._mean_buffer()
        else:
            moved, made = self._server_step(opened, x, steps / self._weight, kept)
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
        else:  # each update's own result is finite, so only rounding takes their mean out of range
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

    def _squared_drifts(self, opened: OpenRound, variate_sum: Array) -> Array:
        plan = self._plan
        after = ServerVariate(None, opened.variate.initial, plan.initial_weight, plan.weight)
        c = self._stored.mean_variate(variate_sum, after, self._block).astype(
            self._block.stored_dtype
        )
        corrections = (equations.correction(c, self._new_variate(each)) for each in plan.counted)
        return np.array([mathematics.squared_norm(each) for each in corrections])

    def _new_variate(self, each: Contribution) -> Array:
        if each.member in self._new_variates:
            return self._new_variates[each.member]
        return self._variate(each.member, each.update.variate)

    def _variate(self, member: str, blob: Blob | None) -> Array:
        try:
            return self._stored.variate(blob, self._block)
        except CorruptData as error:
            raise _blamed_on(member, error) from None

    def _uploaded(self, each: Contribution) -> Array:
        update, block = each.update, self._block
        offset = int(self._reduction.offsets[update.holds_steps, update.left_out][self._number])
        dtype = block.stored_dtype if update.holds_steps else block.dtype
        try:
            return read_frame(self._stored.blobs, update.weights or "", offset, dtype, block.size)
        except CorruptData as error:
            raise _blamed_on(each.member, error) from None


def _blamed_on(member: str, error: CorruptData) -> CorruptData:
    return CorruptData(f"{error}; it is member {member!r}'s, and eviction drops it")


def largest_change(stored: StoredTensors, layout: Layout, old: Blob | None, new: Blob) -> float:
    """The most that any trainable weight differs between two models."""
    changes = (
        mathematics.magnitude(
            mathematics.difference(stored.weights(new, block), stored.weights(old, block))
        )
        for block in layout.trainable
    )
    return max(changes, default=0.0)

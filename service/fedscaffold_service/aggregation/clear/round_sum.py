"""Adds up one block of a round's updates and of the variates, in one pass over the members."""

from collections.abc import Callable
from functools import cache

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.manifest import FLOATS, Array
from fedscaffold.errors import CorruptData
from fedscaffold_service.aggregation.clear.blobs import update_frames
from fedscaffold_service.aggregation.clear.planning import ClearPlan
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.rules.closing import Contribution, Plan
from fedscaffold_service.rules.records import Blob, OpenRound, ServerVariate
from fedscaffold_service.store.blobs import frame_bytes, read_frame
from fedscaffold_service.tensors.layout import Block, Layout
from fedscaffold_service.tensors.reduction import RoundSum, SummedBlock
from fedscaffold_service.tensors.stored import StoredTensors

# A block needs each new variate again for the drifts. Past this many it reads them again.
_REMEMBERED_VARIATES = 10

StepOf = Callable[[Contribution], Array]


def sum_round(stored: StoredTensors, layout: Layout, plan: Plan) -> RoundSum:
    assert isinstance(plan, ClearPlan)
    return _ClearSum(stored, layout, plan)


class _ClearSum:
    def __init__(self, stored: StoredTensors, layout: Layout, plan: ClearPlan) -> None:
        self.stored, self.plan = stored, plan
        self.drifting = [each.member for each in plan.counted if each.update.variate]
        self.changes_variate_sum = bool(plan.addends or self.drifting)
        shapes = {(c.update.holds_steps, c.update.left_out): c.update for c in plan.counted}
        self.offsets = {
            shape: np.cumsum([0, *(frame_bytes(*f) if f else 0 for f in update_frames(layout, u))])
            for shape, u in shapes.items()
        }

    def of_block(self, number: int, block: Block, x: Array | None) -> SummedBlock:
        return _BlockSum(self, number, block).run(x)


class _BlockSum:
    def __init__(self, whole: _ClearSum, number: int, block: Block) -> None:
        self._stored, self._plan, self._offsets = whole.stored, whole.plan, whole.offsets
        self._number, self._block = number, block
        self._weight = sum(each.weight for each in self._plan.counted)
        self._new_variates: dict[str, Array] = {}
        self._cached_variates: dict[Blob | None, Array] = {}
        """The variates of the member being summed, which its step and its addend both need."""
        self._has_variate_sum = whole.changes_variate_sum and block.is_corrected

    def run(self, x: Array | None) -> SummedBlock:
        if self._block.kind == "buffer":
            return SummedBlock(self._mean_buffer(), None, None)
        opened = self._plan.round
        step_of = self._step_of(opened, x) if opened and x is not None else None
        steps, variate_sum = self._sums(step_of)
        mean = np.divide(steps, self._weight, out=steps) if step_of else None
        if not self._has_variate_sum:
            return SummedBlock(mean, None, None)
        drifts = self._squared_drifts(opened, variate_sum) if opened else None
        return SummedBlock(mean, variate_sum, drifts)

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
        block, rounding = self._block, self._plan.algorithm.rounding(opened.number)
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

    def _squared_drifts(self, opened: OpenRound, variate_sum: Array) -> Array:
        plan = self._plan
        after = ServerVariate(None, opened.variate.initial, plan.initial_weight, plan.weight)
        c = self._stored.mean_variate(variate_sum, after, self._block).astype(
            self._block.stored_dtype
        )
        corrections = (equations.correction(c, self._new_variate(each)) for each in plan.counted)
        return np.array([equations.squared_norm(each) for each in corrections])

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
        offset = int(self._offsets[update.holds_steps, update.left_out][self._number])
        dtype = block.stored_dtype if update.holds_steps else block.dtype
        try:
            return read_frame(self._stored.blobs, update.weights or "", offset, dtype, block.size)
        except CorruptData as error:
            raise _blamed_on(each.member, error) from None


def _blamed_on(member: str, error: CorruptData) -> CorruptData:
    return CorruptData(f"{error}; it is member {member!r}'s, and eviction drops it")

"""Says when a sum is complete, and whether the variates' sum must be summed afresh.

A sum is complete as soon as its members are fixed. After a departure, the variates of those who
remain give that sum again.
"""

from dataclasses import dataclass, field, replace

from fedscaffold_service.algorithms.mathematics import needs_recomputing
from fedscaffold_service.rules import closing, membership, totals
from fedscaffold_service.rules.closing import Contribution
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState


@dataclass(frozen=True)
class ClearPlan(closing.Plan):
    addends: tuple[tuple[str, int, Blob], ...] | None
    """To recompute the sum: each holder's name, weight and variate after the round, by name."""
    # These two serve only the drift. A join changes them, and should not void the work.
    weight: int = field(compare=False)
    initial_weight: int = field(compare=False)

    @property
    def blobs(self) -> list[Blob | None]:
        return super().blobs + [variate for _, _, variate in self.addends or ()]


def is_due(state: JobState) -> bool:
    return closing.is_due(state) or totals.is_due(state)


def plan(state: JobState) -> ClearPlan | totals.Plan | None:
    return totals.plan(state) or _plan_close(state)


def _plan_close(state: JobState) -> ClearPlan | None:
    if (close := closing.plan(state)) is None:
        return None
    record, counted = state.record, close.counted
    uncounted = membership.own_variate_weight(state) - sum(
        each.weight for each in counted if each.variate
    )
    largest = max((each.weight * each.update.variate_magnitude for each in counted), default=0.0)
    peak, addends = max(largest, record.variate_peak), None
    # When every holder is counted, a sum from nothing costs no more than one by differences.
    afresh = record.variate_sum_is_stale or not uncounted
    # One counted variate near the peak spares a look at all the others.
    if afresh or needs_recomputing(largest, record.variate_peak):
        after = _variates_after(state, counted)
        largest = max((weight * size for weight, _, size in after.values()), default=0.0)
        if afresh or needs_recomputing(largest, record.variate_peak):
            peak = largest
            addends = tuple((n, w, blob) for n, (w, blob, _) in sorted(after.items()) if blob)
    weight = membership.total_weight(state)
    return ClearPlan(
        **vars(replace(close, peak=peak)),
        addends=addends,
        weight=weight,
        initial_weight=weight - uncounted - sum(each.weight for each in counted),
    )


def _variates_after(
    state: JobState, counted: tuple[Contribution, ...]
) -> dict[str, tuple[int, Blob | None, float]]:
    """Each holder's weight, variate and its magnitude, once the round has closed."""
    after: dict[str, tuple[int, Blob | None, float]] = {
        member.name: (state.weight_of(member), member.variate, member.variate_magnitude)
        for member in state.members.values()
        if member.variate is not None
    }
    for each in counted:
        after[each.member] = (each.weight, each.update.variate, each.update.variate_magnitude)
    return after

"""Tells whether a job is diverging, and whether one with a `tolerance` has stopped moving.

A warm-up or the escape from a saddle also makes updates grow, so only growth to a huge size counts.

One still round proves little, since those who would move the model may have been left out. So every
member must be counted twice meanwhile: first to bring in its news, and then to act on the others'.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from fedscaffold_service.rules.records import Growth, Movement
from fedscaffold_service.rules.state import JobState

_STILL_USUAL, _SUSPECT, _RUNAWAY = 2, 100, 1000
"""Multiples of the usual norm."""
_HUGE_NORM = 1000.0
_FEWEST_RISES = 3
_ROUNDS_TO_SETTLE = 10


def note_norm(state: JobState, norm: float) -> None:
    """Notes the norm of the largest update in the round that has just made the latest model."""
    number, growth = state.record.model, state.record.growth
    if state.options.manual or not (growth or norm):
        return
    if growth is None:
        growth = Growth(norm, number)
    elif norm <= _STILL_USUAL * growth.usual:
        growth = Growth(growth.usual, number)
    elif norm > growth.peak:
        growth = replace(growth, peak=norm, peak_at=number, rises=growth.rises + 1)
    elif number >= growth.peak_at + _ROUNDS_TO_SETTLE:
        growth = Growth(growth.peak, number)
    state.change(growth=growth)


def last_sound_model(state: JobState) -> int | None:
    """The last model before any growth, which the job keeps whatever `keep_models` says."""
    return state.record.growth.sound if state.record.growth else None


def divergence(state: JobState) -> str | None:
    """Why the job must stop, if it must. Only a rollback resumes it."""
    growth = _grown(state, _RUNAWAY)
    if growth is None or growth.peak < _HUGE_NORM:
        return None
    return (
        f"it is diverging: {_account(state, growth)}. Model {growth.sound} is the last sound one, "
        f"so mend that, and then resume with `fedscaffold job rollback JOB {growth.sound}`"
    )


def verdict(state: JobState) -> str:
    """What the status of a job that has ended says of both."""
    text = ", which has stopped moving" * has_stopped(state)
    if why := _not_converged(state):
        text = f", which {why}"
    return f"{text}; it {why}" if (why := _suspect(state)) else text


def doubts(state: JobState) -> list[str]:
    """The reasons to distrust the model of a job that has ended."""
    return [f"the model {why}" for why in (_not_converged(state), _suspect(state)) if why]


def _suspect(state: JobState) -> str:
    growth = _grown(state, _SUSPECT)
    return f"may be diverging: {_account(state, growth)}" if growth else ""


def _grown(state: JobState, factor: float) -> Growth | None:
    growth = state.record.growth
    has_grown = growth and growth.rises >= _FEWEST_RISES and growth.peak > factor * growth.usual
    return growth if has_grown else None


def _account(state: JobState, growth: Growth) -> str:
    cause = "a learning rate that is too high"
    if state.algorithm.keeps_variates:
        cause = f"lr_sum with momentum or Adam (give variate=), corrected hidden layers, or {cause}"
    return (
        f"its updates' norm has grown from {growth.usual:.2g} to {growth.peak:.2g} since model "
        f"{growth.sound}. The likely cause is {cause}"
    )


def note_movement(state: JobState, counted: Iterable[str], largest_change: float) -> None:
    """Notes how far the round that has just made the latest model moved it."""
    number, before, tolerance = state.record.model, state.record.movement, state.options.tolerance
    if tolerance is None:
        return
    for name in counted:
        state.change_member(name, counted_in=(*state.members[name].counted_in[-1:], number))
    if largest_change > tolerance:
        state.change(movement=Movement(number, largest_change, number + 1))
        return
    since = before.still_since if before and before.number == number - 1 else number
    trainers = filter(state.trains, state.members.values())
    has_stopped = all(len(m.counted_in) == 2 and m.counted_in[0] >= since for m in trainers)
    state.change(movement=Movement(number, largest_change, since, has_stopped))


def has_stopped(state: JobState) -> bool:
    movement = _latest(state)
    return movement is not None and movement.has_stopped


def _not_converged(state: JobState) -> str:
    if state.options.tolerance is None or not (movement := _latest(state)) or movement.has_stopped:
        return ""
    return (
        f"has not converged: its round changed a weight by {movement.largest_change:.2g}, "
        f"and the tolerance is {state.options.tolerance:g}"
    )


def _latest(state: JobState) -> Movement | None:
    movement = state.record.movement
    return movement if movement and movement.number == state.record.model else None

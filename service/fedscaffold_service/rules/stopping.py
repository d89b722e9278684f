"""Whether a job with a `tolerance` has stopped moving.

One still round proves little, since those who would move the model may have been left out. So every
member must be counted twice meanwhile: first to bring in its news, and then to act on the others'.
"""

from collections.abc import Iterable

from fedscaffold_service.rules.records import Movement
from fedscaffold_service.rules.state import JobState


def note_movement(state: JobState, counted: Iterable[str], largest_change: float) -> None:
    """For the round that has just made the latest model."""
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


def verdict(state: JobState) -> str:
    """For the status of a job that has ended."""
    if state.options.tolerance is None or (movement := _latest(state)) is None:
        return ""
    if movement.has_stopped:
        return ", which has stopped moving"
    return (
        f", which has not converged: its round changed a weight by {movement.largest_change:.2g}, "
        f"and the tolerance is {state.options.tolerance:g}"
    )


def _latest(state: JobState) -> Movement | None:
    movement = state.record.movement
    return movement if movement and movement.number == state.record.model else None

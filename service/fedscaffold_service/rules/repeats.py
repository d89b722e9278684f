"""Makes a request take effect once, however often its caller retries it."""

from collections.abc import Callable

from fedscaffold_service.rules.state import JobState

Answer = tuple[int, ...]

_MOST_REMEMBERED = 100


def once(state: JobState, request_id: str, act: Callable[[], Answer | None]) -> Answer:
    """The answer of `act`, or the one that it gave before under this id."""
    if (answer := state.record.answered.get(request_id)) is None:
        remember(state, request_id, answer := act() or ())
    return answer


def remember(state: JobState, request_id: str, answer: Answer) -> None:
    if request_id:
        answered = [*state.record.answered.items(), (request_id, answer)]
        state.change(answered=dict(answered[-_MOST_REMEMBERED:]))

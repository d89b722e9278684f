"""A context manager for what every call does several times, since `contextmanager` is slow."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Span(Generic[T]):
    """Begins when made, not when entered. Use it in a `with` at once, or call `end`."""

    def __init__(self, value: T, end: Callable[[T], None]) -> None:
        self._value, self._end = value, end

    def end(self) -> None:
        self._end(self._value)

    def __enter__(self) -> T:
        return self._value

    def __exit__(self, *exception: object) -> None:
        self._end(self._value)

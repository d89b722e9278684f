"""Lets a coordinator, its sites and a service share one process, one at a time and repeatably.

A site's function blocks in its calls, so each needs a thread. Only the thread whose turn it is
runs, and it drives the service's event loop too. The clock moves only when everybody waits.
"""

import asyncio
import random
import selectors
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

THREAD_NAME = "fedscaffold-simulation"
_generators_in_use = threading.RLock()
# NumPy's stubs omit the functions that swap its bit generator.
_numpy_random: Any = np.random


class Deadlocked(Exception):
    """Raised when the clock has reached `Turns.give_up_at`."""


class _Ended(BaseException):
    """Unwinds a site's function. It is no Exception, so that the site's handlers let it pass."""


class VirtualLoop(asyncio.SelectorEventLoop):
    """Stops where another loop would sleep, and does the work of threads on the spot."""

    def __init__(self) -> None:
        self.now = 0.0
        self.idle_for: float | None = None
        super().__init__(_NeverSleeps(self))

    def time(self) -> float:
        return self.now

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class _NeverSleeps(selectors.SelectSelector):
    def __init__(self, loop: VirtualLoop) -> None:
        super().__init__()
        self._loop = loop

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout != 0:
            self._loop.idle_for = timeout
            self._loop.stop()
        return []


class Generators:
    """The states of Python's, NumPy's and PyTorch's generators, of which a site has its own."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = _numpy_random.get_bit_generator(), np.random.get_state(legacy=False)
        self._torch: list[tuple[Any, Any]] = []
        self._cuda_seed: int | None = None
        if (torch := sys.modules.get("torch")) is not None:
            on_cuda = torch.cuda.default_generators
            self._torch = [(each, each.get_state()) for each in (torch.default_generator, *on_cuda)]
            # CUDA has none until it starts, and then takes whichever seed was given last.
            if not on_cuda and torch.cuda.is_available():
                self._cuda_seed = torch.initial_seed()

    def restore(self) -> None:
        random.setstate(self._python)
        generator, state = self._numpy
        _numpy_random.set_bit_generator(generator)
        np.random.set_state(state)  # which also has the spare one of a pair of normals
        for each, kept in self._torch:
            each.set_state(kept)
        if self._cuda_seed is not None:
            sys.modules["torch"].cuda.manual_seed_all(self._cuda_seed)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    _numpy_random.set_bit_generator(np.random.MT19937(seed))
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)


def seed_of(seed: int, place: int) -> int:
    """The seed of the coordinator, at place 0, or of a site, at the places from 1."""
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A process has one set of generators, so a run waits for any other that it is no part of."""
    is_nested = threading.current_thread().name.startswith(THREAD_NAME)
    with nullcontext() if is_nested else _generators_in_use:
        callers = Generators()
        try:
            seed_generators(seed)
            yield
        finally:
            callers.restore()


def seeding_torch(action: Callable[[], T]) -> T:
    """Runs `action` again if it was the first to import PyTorch, which then had no seed."""
    had_torch = "torch" in sys.modules
    result = action()
    return result if had_torch or "torch" not in sys.modules else action()


@dataclass(eq=False)
class _Actor:
    place: int
    is_ready: Callable[[], bool] = lambda: True
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class Turns:
    """Runs one thread at a time. The lead, which is the coordinator, goes first when ready."""

    def __init__(self) -> None:
        self.loop = VirtualLoop()
        self.give_up_at = float("inf")
        self._current = self._lead = _Actor(0)
        self._sites: list[_Actor] = []
        self._threads: dict[_Actor, threading.Thread] = {}
        self._interruption: BaseException | None = None
        self._is_ending = False

    def run(self, lead: Callable[[], None], seed: int) -> None:
        """Runs the lead on a thread, since a notebook's own thread already runs an event loop."""
        with seeded(seed), ThreadPoolExecutor(1, THREAD_NAME) as thread:
            running = thread.submit(lead)
            try:
                running.exception()
            except KeyboardInterrupt:
                self.interrupt(_Ended())
                raise
        running.result()

    def start_site(self, function: Callable[[], None], seed: int) -> None:
        """Starts a site's thread. If its function raises, the lead's call raises the same."""
        ended = (each.place for each in self._sites if each not in self._threads)
        site = _Actor(next(ended, len(self._sites)))

        def act() -> None:
            site.turn.acquire()
            if self._is_ending:
                return
            try:
                seed_generators(seed)
                function()
            except BaseException as error:
                if not self._is_ending:
                    self.interrupt(error)
            if not self._is_ending:
                site.is_ready = lambda: False
                del self._threads[site]
                self._hand_to(self._next())

        self._sites[site.place : site.place + 1] = [site]
        self._threads[site] = threading.Thread(target=act, name=THREAD_NAME, daemon=True)
        self._threads[site].start()

    def join_sites(self) -> None:
        self.wait_until(lambda: not self._threads)

    def end_sites(self) -> None:
        """The lead unwinds those that are still running."""
        self._is_ending = True
        for site, thread in self._threads.items():
            site.turn.release()
            thread.join()
        self._sites, self._threads, self._is_ending = [], {}, False

    def interrupt(self, error: BaseException) -> None:
        """Has the lead's call raise `error`, as soon as the current turn is over."""
        self._interruption = self._interruption or error

    def wait_until(self, is_ready: Callable[[], bool], *, others_first: bool = False) -> None:
        """Passes the turn on until then. With `others_first`, the service runs after all others."""
        if self._is_ending:
            raise _Ended
        actor = self._current
        actor.is_ready = is_ready
        following = self._ready() if others_first else None
        following = following or self._next()
        if following is not actor:
            generators = Generators()
            self._hand_to(following)
            actor.turn.acquire()
            if self._is_ending:
                raise _Ended
            generators.restore()
        if actor is self._lead and (error := self._interruption) is not None:
            self._interruption = None
            raise error

    def _hand_to(self, actor: _Actor) -> None:
        self._current = actor
        actor.turn.release()

    def _next(self) -> _Actor:
        loop = self.loop
        while self._interruption is None:
            loop.run_forever()
            if actor := self._ready():
                return actor
            if loop.idle_for is None or loop.now > self.give_up_at:
                self.interrupt(Deadlocked())
            else:
                loop.now += loop.idle_for
        return self._lead

    def _ready(self) -> _Actor | None:
        if self._interruption is not None or self._lead.is_ready():
            return self._lead
        sites, first = self._sites, self._current.place
        for site in sites[first:] + sites[:first]:
            if site.is_ready():
                return site
        return None

"""Runs a job's operations one after another, and answers each once its changes are on disk.

Operations that arrive during a commit share the next one.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from fedscaffold.errors import FedScaffoldError, JobNotFound, ServiceUnavailable
from fedscaffold_service.aggregation import aggregation_of
from fedscaffold_service.jobs import journal
from fedscaffold_service.jobs.open_calls import OpenCalls, Waiters, is_woken_in_time
from fedscaffold_service.jobs.pauses import PauseMeter
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.tasks import UncancellableFuture
from fedscaffold_service.rules import membership, presence
from fedscaffold_service.rules.records import JobRecord
from fedscaffold_service.rules.state import Event, JobState
from fedscaffold_service.store.interface import StoredJob

T = TypeVar("T")
Operation = Callable[[JobState, float], T]
"""Takes the state and the time. It does no I/O, and may refuse before it changes anything."""
_Queue = list[tuple[Operation[Any], asyncio.Future[Any]]]

_RETRY_SECONDS = 1.0
_TIMER_GRAIN = 0.001


@dataclass
class _Batch:
    """What a committed batch leaves for the event loop to do."""

    answers: list[Any] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    woken: set[str] = field(default_factory=set)
    wakes_everyone: bool = False
    wakes_watchers: bool = False
    reduction_is_due: bool = False
    deleted: bool = False
    next_run: float = math.inf


class Transactions:
    def __init__(self, job: StoredJob, runtime: Runtime, on_due: Callable[[], None]) -> None:
        self.waiters = Waiters()
        self.open_calls = OpenCalls(runtime.clock)
        self.pauses = PauseMeter(runtime.pause_detector, self._run_rules_unless_busy)
        self.deleted = False
        self._job, self._runtime, self._on_due = job, runtime, on_due
        self._queue: _Queue = []
        self._storing: asyncio.Future[_Batch] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reminders = journal.Reminders()
        self._could_not_listen = True
        self._last_state: JobState | None = None
        self._last_record: JobRecord | None = None
        self._must_run_again = False
        self._moved: deque[tuple[str, int, int]] = deque()

    def run(self, operation: Operation[T]) -> asyncio.Future[T]:
        """Queues an operation. An idle job runs it at once, so awaiting it may never yield."""
        answer: UncancellableFuture[T] = UncancellableFuture()
        self._queue.append((operation, answer))
        self.run_rules()
        return answer

    async def once(self, request_id: str, change: Operation[None]) -> None:
        """Runs a change, unless a request with this id has made it already."""
        await self.run(lambda state, now: state.once(request_id, lambda: change(state, now)))

    async def until(
        self, operation: Operation[T | None], *, member: str = "", seconds: float | None = None
    ) -> T | None:
        """Runs it after each change that concerns `member`, or else the job, until it answers."""
        loop = asyncio.get_running_loop()
        deadline = math.inf if seconds is None else loop.time() + seconds
        while True:
            with self.waiters.waiting(member) as woken:
                if (answer := await self.run(operation)) is not None:
                    return answer
                if self._runtime.stopping.is_set():
                    raise ServiceUnavailable("the service is stopping")
                if not await is_woken_in_time(woken, deadline):
                    return None

    async def eventually(self, operation: Operation[T | None]) -> T:
        return cast(T, await self.until(operation))

    def count_bytes(self, member: str, down: int, up: int) -> None:
        """Adds to what a member has moved. It is stored with the next change, if one is to come."""
        self._moved.append((member, down, up))
        if self._last_record and self._last_record.phase == "finished":
            self._run_rules_unless_busy()

    def run_rules(self) -> None:
        """Has the rules run, even with no operation."""
        self._must_run_again = self._storing is not None
        if self._must_run_again:
            return
        queue, self._queue = self._queue, []
        try:
            batch = self._begin([operation for operation, _ in queue])
            if not isinstance(batch, _Batch):
                self._leave_to_thread(queue, batch)
                return
        except Exception as error:
            batch = self._failed(queue, error)
        self._finish(queue, batch)

    async def close(self) -> None:
        while self._storing is not None:
            await asyncio.wait([self._storing])
        self._set_timer(math.inf)

    def _run_rules_unless_busy(self) -> None:
        if not (self._storing or self.deleted or self._runtime.stopping.is_set()):
            self.run_rules()

    def _begin(self, operations: list[Operation[Any]]) -> _Batch | Callable[[], _Batch]:
        """The rules take less time than a switch of threads, so only I/O is left for one."""
        rows = self._job.rows

        def whole_transaction() -> _Batch:
            with rows.transaction() as state:
                return self._apply(operations, state)

        def commit(transaction: ExitStack, batch: _Batch) -> _Batch:
            transaction.close()
            return batch

        if not rows.is_current:
            return whole_transaction
        with ExitStack() as transaction:
            state = transaction.enter_context(rows.transaction())
            batch = self._apply(operations, state)
            return partial(commit, transaction.pop_all(), batch) if state.must_store else batch

    def _leave_to_thread(self, queue: _Queue, rest: Callable[[], _Batch]) -> None:
        def stored(storing: asyncio.Future[_Batch]) -> None:
            waiting.close()
            self._storing = None
            try:
                batch = storing.result()
            except Exception as error:
                batch = self._failed(queue, error)
            self._finish(queue, batch)
            if self._must_run_again:
                self.run_rules()

        loop = asyncio.get_running_loop()
        self._storing = loop.run_in_executor(self._runtime.database_threads, rest)
        waiting = ExitStack()
        waiting.enter_context(self.pauses.waiting_for_store())
        self._storing.add_done_callback(stored)

    def _failed(self, queue: _Queue, error: Exception) -> _Batch:
        if isinstance(error, JobNotFound):
            return _Batch([error] * len(queue), deleted=True)
        journal.log_trouble(self._job.name, error)
        self._could_not_listen = True
        return _Batch([error] * len(queue), next_run=self._runtime.clock() + _RETRY_SECONDS)

    def _finish(self, queue: _Queue, batch: _Batch) -> None:
        journal.log_events(self._job.name, batch.events)
        self.deleted |= batch.deleted
        if batch.wakes_everyone or batch.deleted:
            self.waiters.wake_everyone()
        self.waiters.wake(batch.woken | {""} if batch.wakes_watchers else batch.woken)
        for (_, future), answer in zip(queue, batch.answers, strict=True):
            (future.set_exception if isinstance(answer, Exception) else future.set_result)(answer)
        if batch.reduction_is_due:
            self._on_due()
        self._set_timer(min(batch.next_run, self.open_calls.next_renewal()))

    def _apply(self, operations: list[Operation[Any]], state: JobState) -> _Batch:
        batch, rows, now = _Batch(), self._job.rows, self._runtime.clock()
        reread, self._last_state = state is not self._last_state, state
        before = self._last_record or state.record
        state.events, state.woken = [], set()
        if rows.must_renew_clocks(self._could_not_listen):
            presence.renew_clocks(state, now)
        if pause := self.pauses.take():  # which may have ended after `now` was read
            presence.extend_clocks(state, pause, self._runtime.clock())
        self._could_not_listen = False
        while self._moved:
            membership.count_bytes(state, *self._moved.popleft())
        batch.answers = [_answer(operation, state, now) for operation in operations]
        if not state.deleted:
            self.open_calls.renew_presence(state, now)
            aggregation = aggregation_of(state.options)
            batch.next_run = min(aggregation.advance(state, now), self._reminders.check(state, now))
            changed = reread or rows.caught_up or state.must_store
            batch.reduction_is_due = changed and aggregation.is_due(state)
        batch.deleted = state.deleted
        batch.wakes_everyone = reread or state.record.phase != before.phase
        batch.wakes_watchers = state.record is not before
        batch.events, batch.woken = state.events, state.woken | rows.woken_elsewhere
        self._last_record = state.record
        return batch

    def _set_timer(self, moment: float) -> None:
        """Keeps an earlier timer: a spare look costs less than a timer for each transaction."""
        loop = asyncio.get_running_loop()
        is_wanted = moment < math.inf and not self.deleted and not self._runtime.stopping.is_set()
        when = loop.time() + max(moment - self._runtime.clock(), _TIMER_GRAIN)
        if self._timer and not (is_wanted and self._timer.when() <= when + _TIMER_GRAIN):
            self._timer.cancel()
            self._timer = None
        if is_wanted and self._timer is None:
            self._timer = loop.call_at(when, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.run_rules()


def _answer(operation: Operation[Any], state: JobState, now: float) -> Any:
    if state.deleted:
        return JobNotFound(f"job {state.record.name!r} was deleted")
    try:
        return operation(state, now)
    except FedScaffoldError as refusal:
        return refusal

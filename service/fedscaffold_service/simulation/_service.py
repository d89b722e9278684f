"""The service's own handlers, which the SDK reaches without a socket."""

import asyncio
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import MethodDescriptorProto
from google.protobuf.message import Message

from fedscaffold._contract.wire import chunk_in
from fedscaffold._tooling import Connection
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold_service.backends import open_reducer
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.transfers import SMALL_BYTES
from fedscaffold_service.limits import Limits
from fedscaffold_service.monitoring.audit import AuditTrail
from fedscaffold_service.monitoring.metrics import Metrics
from fedscaffold_service.rpc.admission import Admission
from fedscaffold_service.rpc.aggregation import AggregationService
from fedscaffold_service.rpc.call import Call
from fedscaffold_service.rpc.coordinator import CoordinatorService
from fedscaffold_service.security.gate import Caller, Gate
from fedscaffold_service.simulation._turns import THREAD_NAME, Turns
from fedscaffold_service.store.memory import MemoryStore
from fedscaffold_service.tensors.upload import Data, Diverged

T = TypeVar("T")
Drops = Callable[[], bool]
"""Whether a site fails the round that it has just been offered."""

DROPPED = "dropped by drop_rate"

_LOGS = [logging.getLogger(f"fedscaffold.{name}") for name in ("service", "corrected")]


@contextmanager
def simulated_service(turns: Turns) -> Iterator[Callable[[Drops, int], Connection]]:
    """Runs a service on the lead's thread, and gives the function that makes a connection."""
    loop, limits = turns.loop, Limits(max_lanes=0)
    with ExitStack() as stack:
        stack.callback(loop.close)
        for log in _LOGS:
            log.addFilter(_is_worth_logging)
            stack.callback(log.removeFilter, _is_worth_logging)
        store = MemoryStore(loop.time)
        stack.callback(store.database.close)
        reducer = stack.enter_context(open_reducer(store, None))
        runtime = stack.enter_context(closing(Runtime(store, reducer, limits, store.now)))

        async def start() -> tuple[Registry, AggregationService, CoordinatorService]:
            registry, audit = Registry(runtime), _NoAuditTrail()
            admission = Admission(Gate(registry, None, None), limits, mutual_tls=False)
            for_sites = AggregationService(registry, audit, Metrics(registry))
            return registry, for_sites, CoordinatorService(registry, audit, admission)

        registry, for_sites, for_coordinator = loop.run_until_complete(start())
        try:
            yield partial(_Connection, turns, for_sites, for_coordinator)
        finally:
            turns.end_sites()
            for task in asyncio.all_tasks(loop):
                task.cancel()
            closed = loop.create_task(registry.close())
            loop.run_forever()
            closed.result()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A run's results tell of its job's choices and failures, but not of the service's bugs."""
    return bool(record.exc_info) or not (record.threadName or "").startswith(THREAD_NAME)


class _NoAuditTrail(AuditTrail):
    def __init__(self) -> None: ...

    async def record(self, event: str, **details: Any) -> None: ...


class _Call(Call[Any]):
    """Both ends of one call: the handler sends, and the SDK reads."""

    caller = Caller("none")

    def __init__(self, turns: Turns, handler: Any, request: Any, *, uploads: bool) -> None:
        self._turns, self._upload = turns, request
        self.request = next(request).header if uploads else request
        self._replies: deque[Message | bytes] = deque()
        self._was_read = asyncio.Event()
        self._reply: Message | None = None
        self._error: Exception | None = None
        self._task = turns.loop.create_task(self._answer(handler))
        # So that no site runs ahead of the others. A large update is taken at once, since its site
        # holds its tensors until then.
        self._others_first = isinstance(request, aggregation_pb2.FetchRoundRequest)
        if isinstance(self.request, aggregation_pb2.UpdateHeader):
            first = next(request)
            self._others_first = isinstance(first, bytes) and len(first) <= SMALL_BYTES
            self._upload = chain([first], list(request) if self._others_first else request)

    async def next_chunk(self) -> Data | None:
        message = next(self._upload)
        return chunk_in(message) if isinstance(message, bytes) else None

    async def send(self, message: Message | bytes) -> None:
        self._replies.append(message)
        # Else every site's download would wait in memory for that site's turn.
        if isinstance(message, bytes) and len(message) > SMALL_BYTES:
            self._was_read.clear()
            await self._was_read.wait()

    @property
    def origin(self) -> dict[str, str]:
        return {}

    def reply(self) -> Any:
        self._wait_until(self._task.done)
        if isinstance(self._error, Diverged):
            self._turns.interrupt(self._error)
            self._turns.wait_until(lambda: False)  # until the lead ends this site
        return self._outcome()

    def peek(self) -> Any:
        """The next of a stream of replies, or None at its end."""
        if not self._replies:
            self._wait_until(lambda: bool(self._replies) or self._task.done())
        return self._replies[0] if self._replies else self._outcome()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.peek() is None:
            raise StopIteration
        reply = self._replies.popleft()
        if not self._replies:
            self._was_read.set()
        return chunk_in(reply) if isinstance(reply, bytes) else reply

    def cancel(self) -> None:
        self._task.cancel()

    async def _answer(self, handler: Any) -> None:
        try:
            self._reply = await handler(self)
        except Exception as error:  # left in the task, asyncio would log it if its site was ended
            self._error = error

    def _outcome(self) -> Message | None:
        self._task.result()  # raises if the call was cancelled
        if self._error is not None:
            raise self._error
        return self._reply

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        self._turns.wait_until(is_ready, others_first=self._others_first)


class _Connection(Connection):
    def __init__(
        self,
        turns: Turns,
        for_sites: AggregationService,
        for_coordinator: CoordinatorService,
        drops: Drops,
        seed: int,
    ) -> None:
        self.seed = seed
        self.address, self.closed = "a simulation", threading.Event()
        self._turns, self._drops, self._channels, self._is_recent = turns, drops, [], True
        stub = self._stub(aggregation_pb2.DESCRIPTOR, for_sites)
        stub.FetchRound = partial(self._fetch_unless_dropped, stub.FetchRound)
        # They come from a thread that takes no turns, and no time passes while a site trains.
        stub.Heartbeat = lambda *_, **__: aggregation_pb2.HeartbeatResponse(heartbeat_seconds=3600)
        self.aggregation = cast(Any, stub)
        self.coordinator = cast(Any, self._stub(coordinator_pb2.DESCRIPTOR, for_coordinator))

    def call_once(self, attempt: Callable[[], T], *, deadline: float = math.inf) -> T:
        return attempt()

    call = call_once
    retry_timeout = math.inf

    def in_background(self, work: Callable[[], None]) -> Callable[[float], bool]:
        ended = threading.Event()

        def run() -> None:
            work()
            ended.set()

        self._turns.start_site(run, seed=0)

        def has_ended(seconds: float) -> bool:
            if seconds == math.inf:  # no other wait is worth a simulation's time
                self._turns.wait_until(ended.is_set)
            return ended.is_set()

        return has_ended

    def _stub(self, file: FileDescriptor, handlers: object) -> SimpleNamespace:
        def invoke(handler: Any, method: MethodDescriptorProto, request: Any, **_: Any) -> Any:
            call = _Call(self._turns, handler, request, uploads=method.client_streaming)
            return call if method.server_streaming else call.reply()

        (service,), stub = file.services_by_name.values(), SimpleNamespace()
        for method in service.methods:
            method.CopyToProto(described := MethodDescriptorProto())
            setattr(stub, method.name, partial(invoke, getattr(handlers, method.name), described))
        return stub

    def _fetch_unless_dropped(
        self, fetch: Callable[[Any], _Call], request: aggregation_pb2.FetchRoundRequest, **_: Any
    ) -> _Call:
        while True:
            header = (call := fetch(request)).peek().header
            if header.task != aggregation_pb2.TASK_TRAIN or not self._drops():
                return call
            call.cancel()
            self.aggregation.ReportFailure(
                aggregation_pb2.ReportFailureRequest(
                    job=request.job, member=request.member, ticket=header.ticket, reason=DROPPED
                )
            )

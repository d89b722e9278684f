"""Spreads an upload over further connections, since each carries about a chunk a round trip."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import repeat
from queue import SimpleQueue
from typing import Any, cast

import grpc

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.wire import CHUNK_BYTES
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.streams import cancel, upload
from fedscaffold.errors import FedScaffoldError
from fedscaffold.v1 import aggregation_pb2 as pb

Messages = Iterator[pb.SubmitUpdateRequest]

# A lane is not worth its handshake for less.
_BYTES_PER_LANE = 2 * CHUNK_BYTES
# Seconds of a round trip at which one connection still carries over 500 Mbit/s.
_NEAR = 0.015
_PROBES = 3
_FIRST_BYTES_PER_SECOND = 125e6
# Room for more than the last upload moved, so that one which its lanes held back gets more.
_HEADROOM = 3
# Round trips to wait for grants, enough for the handshakes of a lane that has to connect again.
# One that a balancer sent elsewhere takes longer to be refused.
_GRANT_ROUND_TRIPS = 5


class Link:
    """A site's route to the service, and all that the rest of the SDK knows of lanes.

    A round asks for `wanted_lanes`, has `prepare` connect those that it is offered, and uses them
    in `submit`. How many are of use follows from the heartbeats' times and the last upload's speed.
    """

    def __init__(self, connection: Connection, model_bytes: int) -> None:
        self._connection = connection
        self._upload_bytes = model_bytes
        """Of the last upload, which the next is likely to match."""
        self._round_trip = math.inf
        self._bytes_per_second = _FIRST_BYTES_PER_SECOND

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        """Sends a heartbeat. The quickest so far is the measure of a round trip."""
        started = time.monotonic()
        reply = self._connection.aggregation.Heartbeat(request, timeout=30)
        self._round_trip = min(self._round_trip, time.monotonic() - started)
        return reply

    def measure(self, job: pb.JobRef, member: str) -> None:
        """Times the round trip once, before a round, in which a busy service would seem far."""
        if self._round_trip == math.inf and self._is_large():
            for _ in range(_PROBES):
                if self._round_trip > _NEAR:
                    self.heartbeat(pb.HeartbeatRequest(job=job, member=member))

    @property
    def wanted_lanes(self) -> int:
        if not self._may_use_lanes():
            return 0
        # One more, since a connection stands idle between two chunks until its window comes back.
        wanted = 1 + round(_HEADROOM * self._bytes_per_second * self._round_trip / CHUNK_BYTES)
        return min(wanted, self._upload_bytes // _BYTES_PER_LANE) if wanted > 1 else 0

    def prepare(self, offered_lanes: int) -> None:
        """Lets the lanes' handshakes, two or three round trips, pass while the site trains."""
        self._connection.connect_lanes(self._lanes_to_use(offered_lanes))

    def submit(
        self, header: pb.UpdateHeader, payload: Iterable[Array], nbytes: int, offered_lanes: int
    ) -> pb.SubmitUpdateResponse:
        """Makes one attempt at SubmitUpdate, over lanes if they are of use."""
        send = self._connection.aggregation.SubmitUpdate
        messages, self._upload_bytes = upload(pb.SubmitUpdateRequest, header, payload), nbytes
        if not self._may_use_lanes():
            return send(messages)
        count = self._lanes_to_use(offered_lanes)
        # A very slow link may fail by lanes, as they share its speed. So a retry starts without.
        self._bytes_per_second = 0.0
        header.upload_id = 1 + secrets.randbits(63) if count else 0
        lanes, started = _Lanes(header, _GRANT_ROUND_TRIPS * self._round_trip), time.monotonic()
        with closing(lanes):
            for _ in range(count):
                lanes.open(self._connection)
            reply = send(lanes.spread(messages))
        self._bytes_per_second = lanes.sent / max(time.monotonic() - started, 1e-6)
        return reply

    def _may_use_lanes(self) -> bool:
        return _NEAR < self._round_trip < math.inf and self._is_large()

    def _is_large(self) -> bool:
        return self._upload_bytes >= 2 * _BYTES_PER_LANE

    def _lanes_to_use(self, offered: int) -> int:
        """How many to open. One alone would only take the place of the upload's own connection."""
        return min(offered, self.wanted_lanes) if offered > 1 else 0


class _Lane:
    """One further connection of an upload. gRPC reads its messages on a thread of its own."""

    def __init__(self, idle: "SimpleQueue[_Lane | None]") -> None:
        self.number = 0
        """Until it is granted."""
        self._idle = idle
        self._chunks: SimpleQueue[bytes | None] = SimpleQueue()
        self._answered, self._in_use = threading.Event(), threading.Event()

    def messages(self, header: pb.LaneHeader) -> Iterator[pb.OpenLaneRequest]:
        yield pb.OpenLaneRequest(header=header)
        while (chunk := self._chunks.get()) is not None:
            yield cast(pb.OpenLaneRequest, chunk)
            # A lane's chunks count in their order, so none may follow one that is not yet named.
            self._in_use.wait()
            self._idle.put(self)

    def listen(self, replies: Iterator[pb.OpenLaneResponse]) -> None:
        with suppress(StopIteration, grpc.RpcError, FedScaffoldError, ValueError):
            self.number = next(replies).lane
        self._answered.set()

    def send(self, chunk: bytes) -> None:
        self._chunks.put(chunk)

    def take_into_use(self, deadline: float) -> bool:
        """Whether it is granted by then. If so, the upload must name its first chunk next."""
        self._answered.wait(deadline - time.monotonic())
        if not self.number:
            return False
        self._in_use.set()
        return True

    def end(self) -> None:
        self._chunks.put(None)
        self._answered.set()
        self._in_use.set()


class _Lanes:
    """The lanes of one attempt at an upload."""

    def __init__(self, header: pb.UpdateHeader, grant_seconds: float) -> None:
        self.sent = 0
        self._header = pb.LaneHeader(
            job=header.job, member=header.member, upload_id=header.upload_id
        )
        self._grant_seconds = grant_seconds
        self._connections = ExitStack()
        self._lanes: list[_Lane] = []
        self._idle: SimpleQueue[_Lane | None] = SimpleQueue()

    def open(self, connection: Connection) -> None:
        self._lanes.append(lane := _Lane(self._idle))
        replies = self._connections.enter_context(connection.lane(lane.messages(self._header)))
        self._connections.callback(cancel, replies)  # gRPC would cancel a call that nothing holds
        threading.Thread(target=lane.listen, args=[replies], daemon=True).start()

    def spread(self, messages: Messages) -> Messages:
        yield next(messages)
        deadline, any_in_use = None, False
        for message, lane in self._sent_ahead(messages):
            if not isinstance(message, bytes):
                yield message
                continue
            self.sent += len(message)
            if lane and lane.take_into_use(deadline := deadline or self._deadline()):
                any_in_use = True
            elif not any_in_use:
                yield cast(pb.SubmitUpdateRequest, message)
                continue
            elif lane := self._idle.get():
                lane.send(message)
            else:
                return
            yield pb.SubmitUpdateRequest(lane=lane.number)
        self._end_lanes()

    def close(self) -> None:
        self._idle.put(None)
        self._end_lanes()
        self._connections.close()

    def _sent_ahead(self, messages: Iterator[Any]) -> Iterator[tuple[Any, _Lane | None]]:
        """Each message, and the lane that has sent it without waiting a round trip for its grant.

        The first chunk is left to the upload's own stream, which takes about as long over it.
        """
        ahead: deque[tuple[Any, _Lane | None]] = deque([(next(messages), None)])
        for lane, message in zip(self._lanes, messages, strict=False):
            if isinstance(message, bytes):
                lane.send(message)
            ahead.append((message, lane))
        while ahead:
            yield ahead.popleft()
        yield from zip(messages, repeat(None))

    def _deadline(self) -> float:
        return time.monotonic() + self._grant_seconds

    def _end_lanes(self) -> None:
        for lane in self._lanes:
            lane.end()

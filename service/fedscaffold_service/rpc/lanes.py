"""Further connections for one upload, out of one budget for the whole service.

gRPC lets a connection have about one chunk under way, which a long link carries in a fraction of
its round trip. Python can only widen that window for all alike, and each waiting upload would then
park as much here. So an upload gets more connections instead, and only as many as are to spare.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from fedscaffold.errors import InvalidUpdate, ServiceUnavailable
from fedscaffold.v1.aggregation_pb2 import OpenLaneResponse
from fedscaffold_service import machine
from fedscaffold_service.jobs.capacity import Capacity, spare_connections
from fedscaffold_service.jobs.open_calls import Waiters
from fedscaffold_service.jobs.site import SiteRequests
from fedscaffold_service.rpc.call import Call

# A lane may overtake its upload, or a balancer may have sent that to another replica.
_SECONDS_TO_MEET = 2.0
# Lanes that were offered show among the open sockets within this time.
_CONNECTING_SECONDS = 5.0

_Lane = asyncio.Queue[bytes | None]
"""Holds the lane's next message, and None once it has ended."""


class _Upload:
    def __init__(self) -> None:
        self.lanes: dict[int, _Lane] = {}
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def read(self, number: int) -> bytes:
        if (lane := self.lanes.get(number)) is None:
            raise InvalidUpdate(f"the upload has no lane {number}")
        if (message := await lane.get()) is None:
            raise ServiceUnavailable(f"lane {number} of the upload ended before its chunk")
        lane.task_done()
        return message


class Lanes:
    """All lanes. FetchRound calls `offer`, SubmitUpdate `feeding`, and OpenLane `carry`."""

    def __init__(self, most: int, capacity: Capacity) -> None:
        self.open = 0
        self._most, self._connections = most, capacity.connections
        if self._connections is not None:
            # They pass no check for room, so they get only half of what is kept for members.
            self._most = min(most, spare_connections(self._connections) // 2)
        self._room, self._counted_at = 0, -math.inf
        self._uploads: dict[str, _Upload] = {}
        self._early = Waiters()

    def offer(self, seats: int, wanted: int) -> int:
        """How many lanes a member may ask for, in a round with that many seats."""
        # A round is as slow as its slowest upload, so its members get the same.
        share = min(wanted, self._most // max(seats, 1))
        if not share or self._connections is None:
            return share
        # They stand idle while their site trains, so only a quarter of the room is for them.
        if (now := time.monotonic()) - self._counted_at >= _CONNECTING_SECONDS:
            self._counted_at = now
            self._room = max(self._connections // 4 - machine.open_sockets(), 0)
        offered = min(share, self._room)
        self._room -= offered
        return offered

    @contextmanager
    def feeding(self, call: Call[object], site: SiteRequests, upload_id: int) -> Iterator[None]:
        """Lets lanes join the upload `call` meanwhile, if it has an id."""
        if not upload_id:
            yield
            return
        if (key := _key(site, upload_id)) in self._uploads:
            raise InvalidUpdate(f"member {site.name!r} has another upload with this upload_id")
        upload = self._uploads[key] = _Upload()
        call.read_lane = upload.read
        self._early.wake([key])
        try:
            yield
        finally:
            self._uploads.pop(key).ended.set_result(None)

    async def carry(self, call: Call[object], site: SiteRequests, upload_id: int) -> None:
        """Makes `call` a lane until it or the upload ends. With none to spare, it ends at once."""
        if (key := _key(site, upload_id)) not in self._uploads and self.open < self._most:
            with self._early.waiting(key) as arrived:
                await asyncio.wait([arrived], timeout=_SECONDS_TO_MEET)
        if (upload := self._uploads.get(key)) is None or self.open >= self._most:
            return
        number, lane = len(upload.lanes) + 1, _Lane()
        upload.lanes[number] = lane
        reading = asyncio.create_task(_read_ahead(call, lane))
        self.open += 1
        try:
            await call.send(OpenLaneResponse(lane=number))
            await asyncio.wait([reading, upload.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            self.open -= 1
            while not lane.empty():  # its place in the budget is gone
                lane.get_nowait()
            lane.put_nowait(None)


async def _read_ahead(call: Call[object], lane: _Lane) -> None:
    """Reads a lane with no timeout, since its upload may wait, and times a late chunk out."""
    with suppress(grpc.aio.BaseError):
        while isinstance(message := await call.context.read(), bytes):
            lane.put_nowait(message)
            del message
            await lane.join()


def _key(site: SiteRequests, upload_id: int) -> str:
    return f"{site.job.instance} {upload_id} {site.name}"

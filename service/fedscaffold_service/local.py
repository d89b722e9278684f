"""The real service, inside the calling process."""

import asyncio
import functools
import os
import tempfile
import threading
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from fedscaffold._contract.address import Address
from fedscaffold_service.rpc.server import running_service
from fedscaffold_service.settings import Settings


class LocalService:
    """Listens on a free loopback port, at `address`, from now until it is closed.

    It answers only the programs of the user who runs it.

    Args:
        state_dir: Where its jobs are kept. Without one, they go when it is closed.
    """

    def __init__(self, state_dir: str | os.PathLike[str] | None = None) -> None:
        self._stack = AsyncExitStack()
        started = asyncio.run_coroutine_threadsafe(self._start(state_dir), service_loop())
        self.address: str = started.result()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stack.aclose(), service_loop()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalService at {self.address}>"

    async def _start(self, state_dir: str | os.PathLike[str] | None) -> str:
        async with AsyncExitStack() as stack:
            if state_dir is None:
                state_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedscaffold-"))
            settings = Settings(listen=Address("127.0.0.1", 0), state_dir=Path(state_dir))
            service = await stack.enter_async_context(running_service(settings))
            self._stack = stack.pop_all()
        return str(service.address)


@functools.cache
def service_loop() -> asyncio.AbstractEventLoop:
    """The one event loop of the process, since gRPC's asyncio layer misbehaves with several."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fedscaffold-service", daemon=True).start()
    return loop

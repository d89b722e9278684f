"""A loopback proxy that limits each connection's speed each way, and may delay it."""

import asyncio
import sys
from contextlib import suppress

_BURST_SECONDS = 0.02


async def pump(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rate: float, delay: float
) -> None:
    loop, free_at = asyncio.get_running_loop(), 0.0
    with suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            free_at = max(free_at, loop.time() - _BURST_SECONDS) + len(data) / rate
            await asyncio.sleep(free_at - loop.time())
            loop.call_at(max(free_at, loop.time()) + delay, writer.write, data)
            await writer.drain()
    loop.call_later(delay, writer.close)


async def main(target: str, megabits: float, round_trip: float) -> None:
    host, port = target.split(":")
    shape = (megabits * 1e6 / 8, round_trip / 2)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port))
        await asyncio.gather(pump(reader, far_writer, *shape), pump(far_reader, writer, *shape))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(f"listening on 127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(float, sys.argv[2:])))

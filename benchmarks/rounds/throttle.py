"""A loopback proxy that limits each connection's speed, each way."""

import asyncio
import sys
from contextlib import closing, suppress

_BURST_SECONDS = 0.02


async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rate: float) -> None:
    clock, free_at = asyncio.get_running_loop().time, 0.0
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            free_at = max(free_at, clock() - _BURST_SECONDS) + len(data) / rate
            await asyncio.sleep(free_at - clock())
            writer.write(data)
            await writer.drain()


async def main(target: str, megabits: float) -> None:
    host, port = target.split(":")
    rate = megabits * 1e6 / 8

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port))
        await asyncio.gather(pump(reader, far_writer, rate), pump(far_reader, writer, rate))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(f"listening on 127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], float(sys.argv[2])))

"""Bare gRPC moving fedscaffold's bytes: two models down and one up, with no parsing or copying."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator

import grpc
import numpy as np

from benchmarks.rounds.workload import Workload, chunk_sizes, pattern


def chunks(total: int) -> list[bytes]:
    data = pattern().tobytes()
    return [data[:size] for size in chunk_sizes(total)]


async def serve(workload: Workload) -> None:
    download, uploads = chunks(2 * workload.model_bytes), []
    everyone = asyncio.Barrier(workload.sites)

    async def down(request: bytes, context: grpc.aio.ServicerContext) -> None:
        await everyone.wait()
        for chunk in download:
            await context.write(chunk)

    async def up(requests: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> bytes:
        uploads.append(sum([len(chunk) async for chunk in requests]))
        if len(uploads) % workload.sites == 0:
            print("round", time.time(), sum(map(len, download)), uploads[-1], flush=True)
        return b""

    methods = {
        "Down": grpc.unary_stream_rpc_method_handler(down),
        "Up": grpc.stream_unary_rpc_method_handler(up),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Floor", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


def site(address: str, workload: Workload) -> None:
    channel, upload = grpc.insecure_channel(address), chunks(workload.model_bytes)
    down, up = channel.unary_stream("/Floor/Down"), channel.stream_unary("/Floor/Up")
    while True:
        for _ in down(b""):
            pass
        up(iter(upload))


if __name__ == "__main__":
    np.empty(8 << 20, np.uint8)  # keeps freed chunks in the allocator, as our service does
    role, given = sys.argv[1], Workload.from_argument(sys.argv[2])
    asyncio.run(serve(given)) if role == "server" else site(role, given)

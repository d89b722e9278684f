"""Many sites in one process, each on its own connection.

They speak the real protocol, but send no heartbeats, drop what they download and upload the
initial model.
"""

import asyncio
import sys
from collections.abc import Iterator

import grpc

from benchmarks.rounds.workload import Workload, chunk_sizes, pattern
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import aggregation_pb2_grpc, coordinator_pb2, coordinator_pb2_grpc, tensor_pb2

JOB = pb.JobRef(name="bench")
_SERVICE = "/fedscaffold.v1.AggregationService"


class Link:
    def __init__(self, address: str, chunks: list[bytes], total_bytes: int) -> None:
        self.channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self._stub = aggregation_pb2_grpc.AggregationServiceStub(self.channel)
        self._fetch = self.channel.unary_stream(f"{_SERVICE}/FetchRound")
        self._submit = self.channel.stream_unary(f"{_SERVICE}/SubmitUpdate")
        closing = pb.SubmitUpdateRequest(closing=tensor_pb2.Closing(total_bytes=total_bytes))
        self._body = [*chunks, closing.SerializeToString()]

    async def enroll(self, name: str) -> None:
        reply = await self._stub.Enroll(pb.EnrollRequest(job=JOB, member=name))
        self._tensors = reply.manifest.tensors

    async def take_part(self, name: str) -> None:
        request = pb.FetchRoundRequest(job=JOB, member=name, wait_seconds=30)
        download = self._fetch(request.SerializeToString())
        header = pb.FetchRoundResponse.FromString(await download.read()).header
        while await download.read() is not grpc.aio.EOF:
            pass
        if header.task == pb.TASK_TRAIN:
            await self._submit(self._upload(name, header.ticket))

    def _upload(self, name: str, ticket: pb.Ticket) -> Iterator[bytes]:
        header = pb.UpdateHeader(job=JOB, member=name, ticket=ticket, tensors=self._tensors)
        header.lr_sum.values.append(0.1)
        yield pb.SubmitUpdateRequest(header=header).SerializeToString()
        yield from self._body


async def stay_connected(link: Link, name: str) -> None:
    await link.enroll(name)
    while True:
        await link.take_part(name)


async def answer_for_the_sampled(links: list[Link], members: int) -> None:
    """Members stay present with no call open, and the status says which to answer for."""

    async def share(act: str, names: list[str]) -> None:
        async def work(link: Link, mine: list[str]) -> None:
            for name in mine:
                await getattr(link, act)(name)

        await asyncio.gather(*(work(link, names[n :: len(links)]) for n, link in enumerate(links)))

    everyone = [str(number) for number in range(members)]
    await share("enroll", everyone)
    await share("take_part", everyone)
    coordinator = coordinator_pb2_grpc.CoordinatorServiceStub(links[0].channel)
    async for event in coordinator.WatchJob(coordinator_pb2.WatchJobRequest(job=JOB)):
        if not event.round.continued:
            reply = await coordinator.GetJob(coordinator_pb2.GetJobRequest(job=JOB))
            await share("take_part", list(reply.status.waiting_for))


async def main(address: str, workload: Workload, sites: range) -> None:
    sizes, data = chunk_sizes(workload.model_bytes), pattern().tobytes()
    framed = {n: pb.SubmitUpdateRequest(chunk=data[:n]).SerializeToString() for n in set(sizes)}
    links = [Link(address, [framed[n] for n in sizes], workload.model_bytes) for _ in sites]
    if workload.members:
        await answer_for_the_sampled(links, workload.members)
    else:
        await asyncio.gather(*map(stay_connected, links, map(str, sites)))


if __name__ == "__main__":
    asyncio.run(
        main(sys.argv[1], Workload.from_argument(sys.argv[2]), range(*map(int, sys.argv[3:])))
    )

"""Many sites of a masked job in one process, which hold no model, to measure the service alone.

Each uploads a step of zero under its own mask only. The service cannot tell that from an upload
with shared masks too, and does the same work for it.
"""

import asyncio
import os
import sys
from collections.abc import Iterator

import grpc
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from benchmarks.rounds.light_sites import JOB
from benchmarks.rounds.workload import Workload, chunk_sizes
from fedscaffold._contract import masks
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import aggregation_pb2_grpc, masking_pb2


async def take_part(address: str, workload: Workload, name: str) -> None:
    channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    stub, who = aggregation_pb2_grpc.AggregationServiceStub(channel), {"job": JOB, "member": name}
    manifest = (await stub.Enroll(pb.EnrollRequest(**who, can_mask=True))).manifest
    rates = [0.1 * (spec.name not in manifest.uncorrected) for spec in manifest.tensors]
    skews = [0] * np.count_nonzero(rates)
    pieces, signing_key, key = len(rates) + len(skews), Ed25519PrivateKey.generate(), b""
    while True:
        request = pb.FetchRoundRequest(**who, wait_seconds=30, holdings={"variates": [key]})
        download = stub.FetchRound(request)
        header = (await download.read()).header
        while await download.read() is not grpc.aio.EOF:
            pass
        if header.task != pb.TASK_TRAIN:
            continue
        statement = masking_pb2.Statement(
            member=name,
            exchange_key=(key := os.urandom(32)),
            given=bytes(32),
            bounds=[0] * pieces,
            bits=[32] * pieces,
            rates=rates,
            skews=skews,
            activity=[0] * len(rates),
        )
        offer = masks.signed(statement, signing_key)
        update = pb.UpdateHeader(**who, ticket=header.ticket, tensors=manifest.tensors, offer=offer)
        await stub.SubmitUpdate(_upload(update, masks.Mask(), 0))
        follow, seed = pb.FollowSumRequest(**who, exchange_key=key, wait_seconds=30), os.urandom(16)
        while True:
            step, *_ = [each.step async for each in stub.FollowSum(follow)]
            if step.action == masking_pb2.SUM_ACTION_OVER:
                break
            if step.action == masking_pb2.SUM_ACTION_REVEAL:
                follow.roster, follow.seed = step.roster, seed
            elif step.action == masking_pb2.SUM_ACTION_MASK:
                mask = masks.Mask([seed])
                words = {"exchange_key": key, "roster": step.roster, "check": mask.check()}
                update = pb.UpdateHeader(**who, words=words)
                await stub.SubmitUpdate(_upload(update, mask, workload.model_bytes))


def _upload(
    header: pb.UpdateHeader, mask: masks.Mask, nbytes: int
) -> Iterator[pb.SubmitUpdateRequest]:
    yield pb.SubmitUpdateRequest(header=header)
    for size in chunk_sizes(nbytes):
        yield pb.SubmitUpdateRequest(chunk=mask.apply(np.zeros(size // 4, np.int32)).tobytes())
    yield pb.SubmitUpdateRequest(closing={"total_bytes": nbytes})


async def main(address: str, workload: Workload, sites: range) -> None:
    await asyncio.gather(*(take_part(address, workload, str(number)) for number in sites))


if __name__ == "__main__":
    asyncio.run(
        main(sys.argv[1], Workload.from_argument(sys.argv[2]), range(*map(int, sys.argv[3:])))
    )

"""A member's calls in a masked sum, after its offer: following the sum, and uploading its words."""

from fedscaffold._contract.masks import CHECK_BYTES
from fedscaffold._contract.records import ReceiptStatus
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2
from fedscaffold_service.aggregation.masked import steps
from fedscaffold_service.aggregation.masked.intake import WordsUpload
from fedscaffold_service.aggregation.masked.unmasking import WordFrames
from fedscaffold_service.jobs.site import SiteRequests
from fedscaffold_service.jobs.transfers import Source
from fedscaffold_service.rules.state import JobState


async def follow(
    site: SiteRequests, request: pb.FollowSumRequest, seconds: float
) -> list[pb.FollowSumResponse]:
    key, name = request.exchange_key, site.name

    def look(state: JobState, now: float) -> list[pb.FollowSumResponse] | None:
        site.admit(state, now)
        if request.seed:
            steps.reveal(state, name, key, request.roster, request.seed)
        return steps.next_step(state, name, key)

    answer = await site.job.transactions.until(look, member=name, seconds=seconds)
    return answer or steps.step("WAIT")


async def withdraw(site: SiteRequests, key: bytes, why: str) -> list[pb.FollowSumResponse]:
    await site.run(lambda state, now: steps.withdraw(state, site.name, key, why, now))
    return steps.step("OVER")


async def take_words(
    site: SiteRequests, words: masking_pb2.MaskedWords, source: Source
) -> ReceiptStatus:
    """The upload is judged before it is read, to spare it, and again at the commit."""
    job, name = site.job, site.name
    if len(words.check) != CHECK_BYTES:
        raise InvalidUpdate(f"a check has {CHECK_BYTES} bytes, not {len(words.check)}")
    if (found := await site.run(lambda state, _: steps.awaiting(state, name, words))) is None:
        return "stale"
    frames = await job.runtime.query(lambda: WordFrames.of(job.layout, *found))
    with job.lease() as lease:
        upload = WordsUpload(frames, lease)
        blob = await site.transfer(job.transfers.receive(upload, source))
        commit = site.run(lambda s, _: steps.accept_words(s, name, words, blob, upload.nbytes))
        return "accepted" if await site.transfer(commit) else "stale"

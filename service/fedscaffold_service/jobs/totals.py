"""Reading the totals of the sites' sums."""

from dataclasses import dataclass

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.scores import without_scores
from fedscaffold._contract.sums import Shapes, shapes_of
from fedscaffold._contract.words import evaluation_sum
from fedscaffold.errors import ModelNotFound, WrongState
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.reading import check_model_exists
from fedscaffold_service.jobs.transactions import Operation
from fedscaffold_service.rules import ending, totals
from fedscaffold_service.rules.ending import Publishing
from fedscaffold_service.rules.records import StoredCoverage
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.rules.waiting import Waiting, waiting_for
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download
from fedscaffold_service.tensors.sums import download_of, unpacked


@dataclass(frozen=True)
class FoundTotals:
    shapes: Shapes
    members: list[str]
    examples: int
    download: Download


async def of_enrollment(
    job: RunningJob, member: str, seconds: float, lease: Lease, admit: Operation[None]
) -> FoundTotals | Waiting:
    """The totals of the sums given at the start. `member` is empty for the coordinator."""

    def find(state: JobState, now: float) -> FoundTotals | None:
        admit(state, now)
        totals.check_takes_sums(state)
        if (fixed := state.record.totals) is not None:
            lease.add(fixed.blobs)
            download = download_of(job.runtime.stored, state.options.sums, fixed.values)
            return FoundTotals(state.options.sums, totals.covered(state), fixed.examples, download)
        ending.check_not_failed(state)
        if state.record.phase == "finished":
            raise WrongState(f"job {job.name!r} was finished before it had its totals")
        if member:
            totals.check_has_given(state, member)
        return None

    found = await job.transactions.until(find, member=member, seconds=seconds)
    return found or await job.transactions.run(lambda s, now: find(s, now) or waiting_for(s))


async def of_evaluation(
    job: RunningJob, model: int, average: bool, seconds: float
) -> FoundTotals | Waiting:
    def once_final(state: JobState, now: float) -> bool | None:
        check_model_exists(state, model)
        is_masked_yet = evaluation_sum(model, average) in state.record.rosters
        if model < ending.first_open_evaluation(state) and not is_masked_yet:
            return True
        ending.check_not_failed(state)
        return None

    if not await job.transactions.until(once_final, seconds=seconds):
        return Waiting(f"waiting for the sites to be done with evaluating model {model}")
    due = await job.transactions.run(lambda state, _: Publishing.of(state))
    await job.sums.publish(due)

    def read() -> tuple[StoredCoverage, Tensors] | None:
        if (total := job.results.total(model, average)) is None:
            return None
        coverage, arrays = total
        # A total from before format 3 may hold scores.
        return coverage, without_scores(unpacked(coverage.shapes, [arrays]))[0]

    if due is None or (found := await job.runtime.query(read)) is None:
        raise ModelNotFound(f"no evaluation of model {model} of job {job.name!r} came with sums")
    coverage, sums = found
    if coverage.would_reveal:
        raise WrongState(
            f"the totals of model {model} are not shown, since they differ from an earlier "
            f"model's by {listed(coverage.would_reveal)} alone, whose sums that would reveal"
        )
    if len(coverage.members) < due.least_members:
        raise WrongState(
            f"the totals of model {model} are not shown, since they cover {len(coverage.members)} "
            f"of the {due.least_members} members that min_sum_sites asks for"
        )
    download = Download(sum(array.nbytes for array in sums.values()), iter(sums.values()))
    return FoundTotals(shapes_of(sums), coverage.members, coverage.examples, download)

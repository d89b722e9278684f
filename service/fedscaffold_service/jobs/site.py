"""What one member asks of a job."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Literal, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from fedscaffold._contract.messages import to_message
from fedscaffold._contract.own_statistics import shared_are_much_worse
from fedscaffold._contract.records import Evaluation, Participant, ReceiptStatus
from fedscaffold._contract.sums import Shapes, check_same_shapes, shapes_to_proto
from fedscaffold.errors import CorruptData, InvalidRequest, InvalidUpdate, StorageError
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation import aggregation_of
from fedscaffold_service.aggregation.interface import RoundDownload, UpdateTerms
from fedscaffold_service.algorithms.algorithm import AVERAGE
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.reading import check_averages, check_model_exists
from fedscaffold_service.jobs.transactions import Operation
from fedscaffold_service.jobs.transfers import Sink, Source
from fedscaffold_service.rules import (
    ending,
    membership,
    policies,
    presence,
    quorum,
    tickets,
    totals,
)
from fedscaffold_service.rules.ending import Publishing
from fedscaffold_service.rules.records import OpenRound
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.rules.tickets import Ticket, Verdict
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.store.results import PackedSums
from fedscaffold_service.tensors.download import Download
from fedscaffold_service.tensors.stored import StartingPoint

T = TypeVar("T")
Poll = pb.FetchRoundRequest
Task = Literal["wait", "train", "evaluate", "done"]
Guard = Callable[[JobState], None]
"""Raises if the caller may not act as the member. It runs in each of the call's transactions."""


class Work(Struct, frozen=True):
    task: Task
    model: int
    total_rounds: int | None
    corrected: bool
    heartbeat_seconds: float
    seats: int
    counted_rounds: int
    least_updates: int
    ticket: Ticket | None = None
    config_json: str = ""
    download: RoundDownload | None = None
    average: bool = False


class SiteRequests:
    def __init__(self, job: RunningJob, name: str, process: str, guard: Guard) -> None:
        self.job, self.name = job, name
        self._process, self._guard = process, guard

    async def enroll(self, request: pb.EnrollRequest, examples: int | None) -> pb.EnrollResponse:
        def join(state: JobState, now: float) -> pb.EnrollResponse:
            self._guard(state)
            if (known := state.members.get(self.name)) is not None:
                membership.check_not_evicted(state, self.name)
                if self._process == known.displaced_process:  # it repeats its enrollment
                    membership.check_process(state, self.name, self._process)
            is_member = known is not None and known.standing == "enrolled"
            self.job.runtime.capacity.check_room_for_site(is_member=is_member)
            membership.check_is_expected(state, self.name)
            totals.check_knows_its_members(state)
            if state.options.secure_aggregation and not request.can_mask:
                policies.refuse_unmasked(state, self.name)
            if request.evaluates_only:
                membership.enroll_to_evaluate(state, self.name, self.job.runtime.limits)
            else:
                membership.enroll(state, self.name, examples, self.job.runtime.limits, now)
                if known and known.evaluates_only:
                    state.change_member(self.name, evaluates_only=False)
            membership.set_process(state, self.name, self._process, request.min_sites or 1)
            presence.touch(state, self.name, now)
            return to_message(
                pb.EnrollResponse,
                state.members[self.name],
                instance=self.job.instance,
                heartbeat_seconds=presence.heartbeat_seconds(state),
                sums=shapes_to_proto(state.options.sums),
                min_sum_sites=state.options.min_sum_sites,
                config_json=state.record.config_json,
                secure_aggregation=state.options.secure_aggregation,
                notice=quorum.lack_for_masks(state),
            )

        return await self.job.transactions.run(join)

    async def leave(self, request_id: str) -> None:
        await self.run(
            lambda state, _: state.once(
                request_id, lambda: membership.depart(state, self.name, "retired", membership.LEFT)
            )
        )

    async def heartbeat(self) -> float:
        return await self.run(lambda state, _: presence.heartbeat_seconds(state))

    async def next_work(self, poll: Poll, seconds: float, lease: Lease) -> Work:
        """Waits for the member's next task. Its download may be read while `lease` lasts."""
        idle: Work | None = None

        def look(state: JobState, now: float) -> Work | None:
            nonlocal idle
            self.admit(state, now)
            ending.check_not_failed(state)
            if state.members[self.name].declines_evaluation == poll.evaluates:
                state.change_member(self.name, declines_evaluation=not poll.evaluates, lazily=True)
            if state.record.phase in ("evaluating", "finished"):
                return self._final_work(state, poll, lease, now)
            if state.members[self.name].standing != "enrolled":
                if idle is not None:  # it left while this call waited: only a new call rejoins
                    return idle
                membership.enroll(state, self.name, None, self.job.runtime.limits, now)
                presence.touch(state, self.name, now)
            totals.check_has_given(state, self.name)
            aggregation_of(state.options).note_request(state, self.name, poll, now)
            if (work := self._training(state, poll, lease)) is None:
                idle = self._work(state, "wait")
            return work

        work = await self.job.transactions.until(look, member=self.name, seconds=seconds)
        return cast(Work, work or idle)

    async def send(self, download: Download, sink: Sink) -> None:
        """Sends what `next_work` gave."""
        await self.transfer(self.job.transfers.send(download, sink))

    async def submit(
        self, ticket: Ticket, header: pb.UpdateHeader, report: Participant, source: Source
    ) -> ReceiptStatus:
        """Takes an update, judging its ticket before the upload, to spare it, and at the commit."""
        job, aggregation = self.job, await self.job.sums.aggregation()
        begin_upload = aggregation.take_update(job.runtime.stored, job.layout, header)
        with job.lease() as lease:

            def begin(state: JobState, now: float) -> UpdateTerms | Verdict:
                verdict, opened = tickets.judge(state, self.name, ticket), state.record.round
                tickets.record_spending(state, self.name, report)
                if verdict != "wanted" or opened is None:
                    return verdict
                if self.name in job.failed_transfers:
                    state.rewrite()  # a failed commit keeps its blobs, so do not pile up more
                start = self._leased_start(state, opened, lease)
                rate = opened.server_learning_rate
                return UpdateTerms(start, state.options, state.algorithm, rate)

            expected = await self.run(begin)
            if not isinstance(expected, UpdateTerms):
                return await self._receipt(ticket, expected)
            intake = begin_upload(expected, lease)

            def commit(state: JobState, now: float) -> Verdict:
                verdict = tickets.judge(state, self.name, ticket)
                if verdict == "wanted":
                    tickets.accept(state, self.name, update, report, now)
                return verdict

            try:
                update = await self.transfer(job.transfers.receive(intake, source))
                verdict = await self.transfer(self.run(commit))
            except InvalidUpdate as refusal:
                why = str(refusal)
                await self.run(
                    lambda state, _: tickets.record_refusal(state, self.name, ticket, why)
                )
                raise
            return await self._receipt(ticket, verdict)

    async def submit_sums(
        self, header: pb.SumsHeader, shapes: Shapes, source: Source
    ) -> ReceiptStatus:
        """Takes the member's sums. They are judged before the upload, and again at the commit."""

        def judge(state: JobState, now: float) -> ReceiptStatus:
            totals.check_takes_sums(state)
            check_same_shapes(shapes, state.options.sums, "the job's")
            if list(shapes) != list(state.options.sums):
                raise InvalidRequest("the sums are not in the order of the job's")
            return totals.judge(state, self.name, header.examples, self.job.runtime.limits, now)

        if (verdict := await self.run(judge)) != "accepted":
            return verdict
        with self.job.lease() as lease:
            upload = (await self.job.sums.aggregation()).take_sums(header, shapes, lease)
            sums = await self.job.transfers.receive(upload, source)

            def commit(state: JobState, now: float) -> ReceiptStatus:
                if (verdict := judge(state, now)) == "accepted":
                    state.change_member(self.name, sums=sums, rows_digest=header.rows_digest)
                return verdict

            return await self.run(commit)

    async def report_failure(self, ticket: Ticket, reason: str) -> None:
        await self.run(
            lambda state, now: tickets.record_failure(state, self.name, ticket, reason, now)
        )

    async def report(self, record: Callable[[JobState, str], None]) -> None:
        """Applies a rule that records what the member says outside a round."""
        await self.run(lambda state, _: record(state, self.name))

    async def submit_evaluation(
        self, request: pb.SubmitEvaluationRequest, result: Evaluation
    ) -> ReceiptStatus:
        job, model, average, keep_sums = self.job, request.model, request.average, None
        if request.sums:
            aggregation = await job.sums.aggregation()
            with job.transactions.pauses.waiting_for_store():
                keep_sums = await job.runtime.query(
                    lambda: aggregation.take_evaluation_sums(request)
                )

        def is_final(state: JobState, now: float) -> bool:
            check_model_exists(state, model)
            if average:
                check_averages(state)
                return False
            return model == state.record.model and state.record.phase in ("evaluating", "finished")

        def begin(state: JobState, now: float) -> tuple[bool, bool, PackedSums | None]:
            """Whether it is the final one, whether the job takes it, and the sums to keep."""
            final = is_final(state, now)
            if not ending.takes_evaluation(state, self.name):
                return final, False, None
            misfits = shared_are_much_worse(result.loss, result.metrics)
            if not average and misfits != state.members[self.name].needs_own_statistics:
                state.change_member(self.name, needs_own_statistics=misfits)
            if keep_sums is None or model < ending.first_open_evaluation(state):
                return final, True, None
            sums = keep_sums(state, self.name)
            if not state.record.has_evaluation_sums:
                state.change(has_evaluation_sums=True)
            return final, True, sums

        def settle(state: JobState, now: float) -> Publishing | None:
            if is_final(state, now):
                ending.settle_final_evaluation(state, self.name, now)
            return Publishing.of(state)

        final, is_taken, in_time = await self.run(begin)

        def store() -> ReceiptStatus:
            results = job.results
            if not is_taken:
                return "duplicate" if results.has_evaluation(model, self.name, average) else "stale"
            is_first = results.add_evaluation(model, self.name, result, in_time, average)
            return "accepted" if is_first else "duplicate"

        with job.transactions.pauses.waiting_for_store():
            receipt = await job.runtime.query(store)
        if final:
            await job.sums.publish(await self.run(settle))
        return receipt

    def open_call(self) -> AbstractContextManager[object]:
        """Keeps the member present meanwhile."""
        return self.job.transactions.open_calls.open_call(self.name)

    def admit(self, state: JobState, now: float) -> None:
        """The start of each of this member's transactions."""
        self._guard(state)
        membership.check_not_evicted(state, self.name)
        membership.check_process(state, self.name, self._process)
        presence.touch(state, self.name, now)

    async def run(self, operation: Operation[T]) -> T:
        def admitted(state: JobState, now: float) -> T:
            self.admit(state, now)
            return operation(state, now)

        return await self.job.transactions.run(admitted)

    async def transfer(self, transfer: Awaitable[T]) -> T:
        """Awaits a transfer, and tells the job of a storage fault, which blocks the member."""
        try:
            result = await transfer
        except (CorruptData, StorageError) as error:
            await self.job.transfer_failed(self.name, error)
            raise
        self.job.failed_transfers.pop(self.name, None)
        return result

    def _training(self, state: JobState, poll: Poll, lease: Lease) -> Work | None:
        ticket, opened = tickets.pending_ticket(state, self.name), state.record.round
        if ticket is None or opened is None:
            return None
        download = None
        if not poll.header_only:
            has_variates = state.algorithm.keeps_variates
            start = self._leased_start(state, opened, lease) if has_variates else None
            download = self._download(state, poll, start, lease)
            if state.members[self.name].trains_unscored == poll.evaluates:
                state.change_member(self.name, trains_unscored=not poll.evaluates, lazily=True)
            sent = state.seats[self.name].participant.bytes_down + download.tensors.nbytes
            state.change_seat(self.name, bytes_down=sent, lazily=True)
        return self._work(state, "train", ticket, opened.config_json, download)

    def _final_work(self, state: JobState, poll: Poll, lease: Lease, now: float) -> Work:
        if poll.evaluates and ending.begin_final_evaluation(state, self.name):
            average = poll.evaluates_average and AVERAGE.name in state.record.arrays
            if poll.header_only:
                download = None
            elif average:
                lease.add(blobs := (state.average, state.record.frozen))
                download = RoundDownload(self.job.downloads.model(*blobs, set(poll.held_digests)))
            else:
                download = self._download(state, poll, None, lease)
            work = self._work(state, "evaluate", None, state.record.config_json, download)
            return replace(work, average=average)
        ending.settle_final_evaluation(state, self.name, now)
        return self._work(state, "done")

    def _download(
        self, state: JobState, poll: Poll, start: StartingPoint | None, lease: Lease
    ) -> RoundDownload:
        aggregation = aggregation_of(state.options)
        return aggregation.download(self.job.downloads, state, self.name, poll, start, lease)

    def _leased_start(self, state: JobState, opened: OpenRound, lease: Lease) -> StartingPoint:
        c_i = state.members[self.name].variate or state.record.initial_variates
        model = state.models[state.record.model].weights
        start = StartingPoint(model, opened.variate, c_i, state.algorithm.rounding(opened.number))
        lease.add(start.blobs)
        return start

    async def _receipt(self, ticket: Ticket, verdict: Verdict) -> ReceiptStatus:
        if verdict != "ended":
            return "accepted" if verdict == "wanted" else verdict
        job = self.job
        attempt = await job.runtime.query(lambda: job.results.attempt(ticket.round, ticket.attempt))
        return tickets.judge_by_history(ticket, attempt)

    def _work(
        self,
        state: JobState,
        task: Task,
        ticket: Ticket | None = None,
        config_json: str = "",
        download: RoundDownload | None = None,
    ) -> Work:
        is_manual = state.options.manual
        return Work(
            task=task,
            model=state.record.model,
            total_rounds=state.options.rounds,
            corrected=state.algorithm.keeps_variates,
            heartbeat_seconds=presence.heartbeat_seconds(state),
            seats=len(state.seats),
            counted_rounds=state.members[self.name].counted_rounds,
            least_updates=len(state.seats) if is_manual else quorum.updates_needed(state),
            ticket=ticket,
            config_json=config_json,
            download=download,
        )

"""The handlers of AggregationService."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from fedscaffold._contract.checks import (
    MAX_REASON_LENGTH,
    config_from_json,
    config_to_json,
    optional_examples,
    printable,
)
from fedscaffold._contract.sums import shapes_from_proto
from fedscaffold._contract.wire import PROTOCOL, RECEIPT_CODES
from fedscaffold.errors import InvalidRequest, InvalidUpdate, JobNotFound, PermissionDenied
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.jobs import masking, reading, totals
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.jobs.site import SiteRequests
from fedscaffold_service.jobs.transactions import Operation
from fedscaffold_service.monitoring.audit import AuditTrail
from fedscaffold_service.monitoring.metrics import Metrics
from fedscaffold_service.rpc import replies, requests
from fedscaffold_service.rpc.call import Call
from fedscaffold_service.rpc.lanes import Lanes
from fedscaffold_service.rpc.requests import NamesJob, NamesMember
from fedscaffold_service.rules import policies, waiting
from fedscaffold_service.rules.records import JobRecord, Member
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease

_LONGEST_POLL = 30.0


class AggregationService:
    def __init__(self, registry: Registry, audit: AuditTrail, metrics: Metrics) -> None:
        self._registry, self._audit, self._metrics = registry, audit, metrics
        self._limits = registry.runtime.limits
        self._lanes = Lanes(self._limits.max_lanes, registry.runtime.capacity)
        metrics.gauge("open_lanes", "Lanes that uploads hold.", lambda: self._lanes.open)

    async def Enroll(self, call: Call[pb.EnrollRequest]) -> pb.EnrollResponse:
        site = await self._site(call)
        enrollment = site.enroll(call.request, requests.examples(call.request))
        with site.job.transactions.pauses.waiting_for_store():
            enrolled = await self._audit.after(enrollment, "enrolled", **_entry(site, call))
        enrolled.manifest.CopyFrom(site.job.layout.manifest.to_proto())
        return enrolled

    async def Leave(self, call: Call[pb.LeaveRequest]) -> pb.LeaveResponse:
        site = await self._site(call)
        leaving = site.leave(requests.request_id(call.request))
        await self._audit.after(leaving, "left", **_entry(site, call))
        return pb.LeaveResponse()

    async def FetchRound(self, call: Call[pb.FetchRoundRequest]) -> None:
        request, site = call.request, await self._site(call)
        seconds = _poll_seconds(request.wait_seconds)
        with site.open_call(), site.job.lease() as lease:
            work = await site.next_work(request, seconds, lease)
            if work.download is not None:
                entry = _entry(site, call)
                await self._record(site.job, "model_downloaded", **entry, model=work.model)
            header = replies.round_header(work)
            if work.download is not None and work.download.header is not None:
                header.MergeFrom(work.download.header)
            if work.task == "train":
                header.lanes = self._lanes.offer(work.seats, request.wanted_lanes)
            await call.send(pb.FetchRoundResponse(header=header))
            if work.download is not None:
                await site.send(work.download.tensors, call.send)

    async def SubmitUpdate(self, call: Call[pb.UpdateHeader]) -> pb.SubmitUpdateResponse:
        header, site = call.request, await self._site(call)
        if header.HasField("words"):
            with site.open_call(), self._lanes.feeding(call, site, header.upload_id):
                receipt = await masking.take_words(site, header.words, call.next_chunk)
            return pb.SubmitUpdateResponse(status=RECEIPT_CODES[receipt])
        ticket = requests.ticket(header.ticket, self._limits)
        requests.check_tensors(header, site.job.layout.manifest)
        report = requests.participant(header, site.name, self._limits)
        if header.data:
            raise InvalidUpdate("the header's data must be empty; send the tensors as chunks")
        with site.open_call(), self._lanes.feeding(call, site, header.upload_id):
            receipt = await site.submit(ticket, header, report, call.next_chunk)
        self._metrics.updates.labels(receipt).inc()
        return pb.SubmitUpdateResponse(status=RECEIPT_CODES[receipt])

    async def OpenLane(self, call: Call[pb.LaneHeader]) -> None:
        await self._lanes.carry(call, await self._site(call), call.request.upload_id)

    async def SubmitEvaluation(
        self, call: Call[pb.SubmitEvaluationRequest]
    ) -> pb.SubmitEvaluationResponse:
        site = await self._site(call)
        result = requests.evaluation(call.request, self._limits)
        call.received += sum(each.ByteSize() for each in call.request.sums)
        receipt = await site.submit_evaluation(call.request, result)
        return pb.SubmitEvaluationResponse(status=RECEIPT_CODES[receipt])

    async def ReportFailure(self, call: Call[pb.ReportFailureRequest]) -> pb.ReportFailureResponse:
        site = await self._site(call)
        reason = printable(call.request.reason[:MAX_REASON_LENGTH])[:MAX_REASON_LENGTH]
        if rule := printable(requests.short_id(call.request.rule, "rule")):
            refusal, stops = f"{rule}: {reason}", call.request.stops
            await site.report(partial(policies.record_refusal, refusal=refusal, stops=stops))
        elif call.request.failure:
            await site.report(partial(policies.record_failure, failure=call.request.failure))
        elif call.request.queued:
            await site.report(policies.record_queued)
        else:
            await site.report_failure(requests.ticket(call.request.ticket, self._limits), reason)
        return pb.ReportFailureResponse()

    async def ReportColumns(self, call: Call[pb.ReportColumnsRequest]) -> pb.ReportColumnsResponse:
        site, found = await self._site(call), dict(sorted(call.request.findings.items()))
        summary = call.request.summary_json
        summary = summary and config_to_json(config_from_json(summary))
        await site.report(partial(policies.record_columns, findings=found, summary=summary))
        return pb.ReportColumnsResponse()

    async def ListSiteJobs(self, call: Call[pb.ListSiteJobsRequest]) -> None:
        name, runtime = self._limits.name(call.request.member, "member"), self._registry.runtime
        if only := call.request.job.name and await self._job(call):
            await only.transactions.run(lambda state, _: call.caller.check(state))
        for record, member in await runtime.query(lambda: runtime.store.jobs_of(name)):
            is_asked = not only or only.name == record.name
            is_admitted = call.caller.identity in (None, member.identity)
            if is_asked and is_admitted and member.standing != "evicted":
                with suppress(JobNotFound):
                    await call.send(await self._site_job(record, member))

    async def Heartbeat(self, call: Call[pb.HeartbeatRequest]) -> pb.HeartbeatResponse:
        return pb.HeartbeatResponse(heartbeat_seconds=await (await self._site(call)).heartbeat())

    async def FetchModel(self, call: Call[pb.FetchModelRequest]) -> None:
        async with self._reader(call) as (job, admit, lease, entry):
            choice, held = requests.model_choice(call.request), set(call.request.held_digests)
            model, download = await reading.model(job, choice, lease, admit, held)
            await self._record(job, "model_downloaded", **entry, model=model)
            header = pb.ModelHeader(model=model, manifest=job.layout.manifest.to_proto())
            await call.send(pb.FetchModelResponse(header=header))
            await job.transfers.send(download, call.send)

    async def SubmitSums(self, call: Call[pb.SumsHeader]) -> pb.SubmitSumsResponse:
        header, site = call.request, await self._site(call)
        optional_examples(header.examples, 1)
        shapes = shapes_from_proto(header.sums)
        requests.short_id(header.rows_digest, "rows_digest")
        with site.open_call():
            receipt = await site.submit_sums(header, shapes, call.next_chunk)
        return pb.SubmitSumsResponse(status=RECEIPT_CODES[receipt])

    async def FetchTotals(self, call: Call[pb.FetchTotalsRequest]) -> None:
        request, seconds = call.request, _poll_seconds(call.request.wait_seconds)
        async with self._reader(call) as (job, admit, lease, entry):
            if not request.HasField("model"):
                member = entry.get("member", "")
                found = await totals.of_enrollment(job, member, seconds, lease, admit)
            elif not request.member:
                found = await totals.of_evaluation(job, request.model, request.average, seconds)
            else:
                raise InvalidRequest("only the coordinator reads the totals of an evaluation")
            await call.send(pb.FetchTotalsResponse(header=replies.totals_header(found)))
            if isinstance(found, totals.FoundTotals):
                await self._record(job, "totals_downloaded", **entry)
                await job.transfers.send(found.download, call.send)

    async def FollowSum(self, call: Call[pb.FollowSumRequest]) -> None:
        request, site = call.request, await self._site(call)
        with site.open_call():
            if why := printable(request.withdrawal[:MAX_REASON_LENGTH])[:MAX_REASON_LENGTH]:
                if rule := printable(requests.short_id(request.rule, "rule")):
                    refusal = f"{rule}: {why}"
                    await site.report(partial(policies.record_refusal, refusal=refusal, stops=True))
                answer = await masking.withdraw(site, request.exchange_key, why)
            else:
                answer = await masking.follow(site, request, _poll_seconds(request.wait_seconds))
            for message in answer:
                await call.send(message)

    async def CheckAccess(self, call: Call[pb.CheckAccessRequest]) -> pb.CheckAccessResponse:
        if call.request.member and call.caller.is_viewer:
            raise PermissionDenied("the viewer token does not admit a member")
        if call.request.job.name:
            await (await self._job(call)).transactions.run(
                lambda state, _: call.caller.check(state)
            )
        return pb.CheckAccessResponse(
            protocol=PROTOCOL,
            max_model_bytes=min(self._limits.max_model_bytes, 2**64 - 1),
        )

    @asynccontextmanager
    async def _reader(
        self, call: Call[NamesMember]
    ) -> AsyncIterator[tuple[RunningJob, Operation[None], Lease, dict[str, str]]]:
        """For a member's or the coordinator's download: the job, the check that starts each
        transaction, a lease, and the entry for the audit trail.
        """
        if not call.request.member:
            job = await self._job(call)
            with job.lease() as lease:
                yield job, lambda state, now: None, lease, {"job": job.name, **call.origin}
            return
        site = await self._site(call)
        with site.open_call(), site.job.lease() as lease:
            yield site.job, site.admit, lease, _entry(site, call)

    async def _site_job(self, record: JobRecord, stored: Member) -> pb.ListSiteJobsResponse:
        def add_details(state: JobState, now: float) -> None:
            member, members = state.members[stored.name], state.members
            absent = (members.group("invited") | members.group("absent")) - {member.name}
            reply.needed = waiting.needs_program(state.record, member)
            reply.model = state.record.model
            reply.stalled = waiting.is_stalled(state, member.name)
            reply.stopped, reply.queued = member.stopped, member.queued
            reply.absent.extend(sorted(absent)[: replies.MOST_AWAITED])

        program = record.options.get("program")
        reply = pb.ListSiteJobsResponse(name=record.name, instance=record.instance, program=program)
        if waiting.needs_program(record, stored):  # so that old jobs cost a poll no transaction
            job = await self._registry.find(record.name, record.instance)
            await job.transactions.run(add_details)
        return reply

    async def _record(self, job: RunningJob, event: str, /, **details: object) -> None:
        """Writes to the audit trail, for whose disk a site waits as it does for the store's."""
        with job.transactions.pauses.waiting_for_store():
            await self._audit.record(event, **details)

    async def _job(self, call: Call[NamesJob]) -> RunningJob:
        job = call.request.job
        return await self._registry.find(self._limits.name(job.name, "job"), job.instance)

    async def _site(self, call: Call[NamesMember]) -> SiteRequests:
        name = self._limits.name(call.request.member, "member")
        process = requests.short_id(call.request.job.process, "process")
        job = await self._job(call)
        call.count_bytes = partial(job.transactions.count_bytes, name)
        return SiteRequests(job, name, process, call.caller.check)


def _poll_seconds(asked: float) -> float:
    if not asked >= 0:
        raise InvalidRequest(f"wait_seconds must be at least 0, not {asked}")
    return min(asked, _LONGEST_POLL)


def _entry(site: SiteRequests, call: Call[object]) -> dict[str, str]:
    return {"job": site.job.name, "member": site.name, **call.origin}

"""The handlers of CoordinatorService."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable
from contextlib import suppress
from typing import Literal

from fedscaffold._contract.checks import config_from_json
from fedscaffold._contract.credentials import NO_JOB, MemberRef
from fedscaffold._contract.manifest import FLOAT64, Manifest
from fedscaffold.errors import InvalidRequest, JobNotFound, PermissionDenied
from fedscaffold.v1 import coordinator_pb2 as pb
from fedscaffold_service.jobs import branching, reading, steering
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.registry import NewJob, Registry
from fedscaffold_service.jobs.tasks import uncancellable
from fedscaffold_service.jobs.transactions import Operation
from fedscaffold_service.monitoring.audit import AuditTrail
from fedscaffold_service.rpc import replies, requests
from fedscaffold_service.rpc.admission import Admission
from fedscaffold_service.rpc.call import Call
from fedscaffold_service.rpc.requests import HasRequestId, NamesJob, NamesMember
from fedscaffold_service.rules import ending, membership
from fedscaffold_service.rules.steering import configure
from fedscaffold_service.security import tokens

# The largest that the database's signed 64-bit integers hold.
_LAST_SEQUENCE = 2**63 - 1

_log = logging.getLogger("fedscaffold.service")


class CoordinatorService:
    def __init__(self, registry: Registry, audit: AuditTrail, admission: Admission) -> None:
        self._registry, self._audit, self._admission = registry, audit, admission
        self._limits = registry.runtime.limits

    async def CreateJob(self, call: Call[pb.JobHeader]) -> pb.CreateJobResponse:
        runtime = self._registry.runtime
        new = await runtime.query(
            lambda: requests.new_job(call.request, self._limits, self._identity_of)
        )
        new = dataclasses.replace(new, has_credentials=not self._admission.gate.is_open)
        job = await self._registry.create(new, call.next_chunk)
        await self._record_creation(call, job, new)
        return pb.CreateJobResponse(status=await _status(job, call))

    async def GetJob(self, call: Call[pb.GetJobRequest]) -> pb.GetJobResponse:
        job = await self._job(call)
        if call.request.with_manifest and call.caller.is_viewer:
            raise PermissionDenied("the viewer token does not read a job's manifest")
        manifest = job.layout.manifest.to_proto() if call.request.with_manifest else None
        return pb.GetJobResponse(status=await _status(job, call), manifest=manifest)

    async def ListJobs(self, call: Call[pb.ListJobsRequest]) -> None:
        for job in await self._registry.all():
            with suppress(JobNotFound):
                await call.send(pb.ListJobsResponse(status=await _status(job, call)))

    async def ConfigureJob(self, call: Call[pb.ConfigureJobRequest]) -> pb.ConfigureJobResponse:
        job, changes = await self._job(call), requests.option_changes(call.request)
        entry = {"job": job.name, "options": list(changes), **call.origin}
        change = _once(call, job, lambda state, now: configure(state, changes, now))
        await self._audit.after(change, "job_configured", **entry)
        return pb.ConfigureJobResponse()

    async def FinishJob(self, call: Call[pb.FinishJobRequest]) -> pb.FinishJobResponse:
        job = await self._job(call)
        await self._audit.after(
            _once(call, job, ending.finish), "job_finished", job=job.name, **call.origin
        )
        return pb.FinishJobResponse()

    async def RollBackJob(self, call: Call[pb.RollBackJobRequest]) -> pb.RollBackJobResponse:
        request, job = call.request, await self._job(call)
        if not (request.HasField("model") or request.best):
            raise InvalidRequest("a rollback must name its model")
        choice: int | Literal["best"] = "best" if request.best else request.model

        async def roll_back_and_record() -> int:
            source, copy = await branching.roll_back(job, choice, requests.request_id(request))
            entry = {"job": job.name, "model": source, "copy": copy, **call.origin}
            await self._audit.record("job_rolled_back", **entry)
            return copy

        copy = await uncancellable(asyncio.create_task(roll_back_and_record()))
        return pb.RollBackJobResponse(model=copy)

    async def ForkJob(self, call: Call[pb.ForkJobRequest]) -> pb.ForkJobResponse:
        request, job = call.request, await self._job(call)
        name, changes = self._limits.name(request.name, "job"), requests.option_changes(request)
        new = await branching.plan_fork(job, name, changes, requests.request_id(request))

        async def fork_and_record() -> RunningJob:
            choice = requests.model_choice(request)
            forked, model = await branching.fork(self._registry, job, new, choice)
            await self._record_creation(call, forked, new, forked_from=job.name, model=model)
            return forked

        # A caller that tires of a long copy and repeats its call then finds the job made.
        forked = await uncancellable(asyncio.create_task(fork_and_record()))
        return pb.ForkJobResponse(status=await _status(forked, call))

    async def WatchJob(self, call: Call[pb.WatchJobRequest]) -> None:
        job = await self._job(call)
        after = None if call.request.status_only else _after_sequence(call)
        async for event in reading.watch(job, after):
            if isinstance(event, reading.Status):
                await call.send(pb.WatchJobResponse(status=replies.job_status(event, call.caller)))
                continue
            for part in replies.round_summaries(event):
                await call.send(pb.WatchJobResponse(round=part))

    async def DeleteJob(self, call: Call[pb.DeleteJobRequest]) -> pb.DeleteJobResponse:
        try:
            job = await self._job(call)
            deletion = self._registry.delete(job)
            await self._audit.after(deletion, "job_deleted", job=job.name, **call.origin)
        except JobNotFound:
            if not call.request.job.instance:  # with one, this is the repeat of a call that worked
                raise
            # A crash may have come between that call's deletion and its entry.
            await self._audit.record("job_deleted", job=call.request.job.name, **call.origin)
        return pb.DeleteJobResponse()

    async def EnrollMember(self, call: Call[pb.EnrollMemberRequest]) -> pb.EnrollMemberResponse:
        job, name = await self._job(call), self._member(call)
        examples, limits = requests.examples(call.request), self._limits
        change = _once(call, job, lambda s, now: membership.enroll(s, name, examples, limits, now))
        await self._audit.after(change, "enrolled", job=job.name, member=name, **call.origin)
        return pb.EnrollMemberResponse()

    async def EvictMember(self, call: Call[pb.EvictMemberRequest]) -> pb.EvictMemberResponse:
        job, name = await self._job(call), self._member(call)
        why = "the coordinator evicted it"
        change = _once(call, job, lambda state, _: membership.depart(state, name, "evicted", why))
        await self._change_access(call, job, name, change, "evicted")
        return pb.EvictMemberResponse()

    async def IssueToken(self, call: Call[pb.IssueTokenRequest]) -> pb.IssueTokenResponse:
        job, name = await self._job(call), self._member(call)
        token = tokens.new_site_token(MemberRef(job.name, name))
        giving = self._giving_access(name, token_hash=tokens.hash_of(token))
        change = job.transactions.once("", giving)
        await self._change_access(call, job, name, change, "token_issued")
        self._warn_if_open()
        return pb.IssueTokenResponse(token=token)

    async def RevokeToken(self, call: Call[pb.RevokeTokenRequest]) -> pb.RevokeTokenResponse:
        job, name = await self._job(call), self._member(call)
        change = _once(call, job, lambda state, _: membership.end_access(state, name))
        await self._change_access(call, job, name, change, "token_revoked")
        return pb.RevokeTokenResponse()

    async def AddSite(self, call: Call[pb.AddSiteRequest]) -> pb.AddSiteResponse:
        job, name = await self._job(call), self._member(call)
        identity = await job.runtime.query(lambda: self._identity_of(name))
        change = _once(call, job, self._giving_access(name, identity=identity))
        await self._change_access(call, job, name, change, "site_added")
        return pb.AddSiteResponse()

    async def IssueIdentity(self, call: Call[pb.IssueIdentityRequest]) -> pb.IssueIdentityResponse:
        name = self._limits.name(call.request.site, "site")
        token = tokens.new_site_token(MemberRef(NO_JOB, name))
        change = steering.issue_identity(self._registry, name, tokens.hash_of(token))
        await self._change_access(call, None, name, change, "identity_issued")
        self._warn_if_open()
        return pb.IssueIdentityResponse(token=token)

    async def RevokeIdentity(
        self, call: Call[pb.RevokeIdentityRequest]
    ) -> pb.RevokeIdentityResponse:
        name = self._limits.name(call.request.site, "site")
        change = steering.revoke_identity(self._registry, name)
        await self._change_access(call, None, name, change, "identity_revoked")
        return pb.RevokeIdentityResponse()

    async def ListIdentities(self, call: Call[pb.ListIdentitiesRequest]) -> None:
        for each, jobs in await steering.identities_with_jobs(self._registry):
            revoked = each.token_hash is None
            await call.send(
                pb.ListIdentitiesResponse(
                    name=each.name, revoked=revoked, issued_at=each.issued_at, jobs=jobs
                )
            )

    async def ListMembers(self, call: Call[pb.ListMembersRequest]) -> None:
        if (with_summaries := call.request.with_summaries) and call.caller.is_viewer:
            raise PermissionDenied("the viewer token does not read the sites' summaries")
        model, members = await reading.members(await self._job(call))
        for page in replies.member_pages(model, members, with_summaries):
            await call.send(pb.ListMembersResponse(members=page))

    async def OpenRound(self, call: Call[pb.OpenRoundRequest]) -> pb.OpenRoundResponse:
        request, job = call.request, await self._job(call)
        self._limits.check("max_members", len(request.members), "the number of members")
        names = [self._limits.name(name, "member") for name in request.members]
        config = config_from_json(request.config_json)
        number, attempt = await steering.open_round(
            job, names, config, requests.request_id(request)
        )
        return pb.OpenRoundResponse(round=number, attempt=attempt)

    async def CloseRound(self, call: Call[pb.CloseRoundRequest]) -> None:
        job = await self._job(call)
        attempt = await steering.close_round(job, call.request.round, call.request.attempt)
        for part in replies.round_summaries(attempt):
            await call.send(pb.CloseRoundResponse(round=part))

    async def AbortRound(self, call: Call[pb.AbortRoundRequest]) -> pb.AbortRoundResponse:
        await steering.abort_round(await self._job(call), call.request.round, call.request.attempt)
        return pb.AbortRoundResponse()

    async def ReadHistory(self, call: Call[pb.ReadHistoryRequest]) -> None:
        every, whole_from = call.request.detail_every or 1, call.request.detail_from
        async for attempt in reading.history(await self._job(call), _after_sequence(call)):
            is_brief = attempt.number < whole_from and attempt.number % every > 0
            for part in replies.round_summaries(attempt, is_brief):
                await call.send(pb.ReadHistoryResponse(round=part))

    async def ListEvaluations(
        self, call: Call[pb.ListEvaluationsRequest]
    ) -> pb.ListEvaluationsResponse:
        request = call.request
        after = min(request.after_serial, 2**63 - 1) if request.HasField("after_serial") else None
        serial, models = await reading.evaluated_models(await self._job(call), after)
        return pb.ListEvaluationsResponse(serial=serial, models=models)

    async def ReadEvaluations(self, call: Call[pb.ReadEvaluationsRequest]) -> None:
        request, job = call.request, await self._job(call)
        found = reading.evaluations(job, request.average, request.from_model, request.models)
        async for results, means in found:
            for part in replies.evaluations(results, means):
                await call.send(part)

    async def RecordMetrics(self, call: Call[pb.RecordMetricsRequest]) -> pb.RecordMetricsResponse:
        metrics = requests.metrics(call.request.metrics, self._limits)
        job, request_id = await self._job(call), requests.request_id(call.request)
        await steering.record_metrics(job, call.request.model, metrics, request_id)
        return pb.RecordMetricsResponse()

    async def ReadVariates(self, call: Call[pb.ReadVariatesRequest]) -> None:
        job = await self._job(call)
        member = self._member(call) if call.request.member else None
        specs = job.layout.manifest.variates
        if member is None:
            specs = tuple(dataclasses.replace(spec, dtype=FLOAT64) for spec in specs)
        with job.lease() as lease:
            download = await reading.variate(job, member, call.request.rounded, lease)
            await self._audit.record(
                "variate_downloaded", job=job.name, member=member, **call.origin
            )
            await call.send(pb.ReadVariatesResponse(header=Manifest(specs).to_proto()))
            await job.transfers.send(download, call.send)

    def _giving_access(self, name: str, **credential: str | None) -> Operation[None]:
        return lambda state, _: membership.give_access(state, name, self._limits, **credential)

    async def _change_access(
        self,
        call: Call[object],
        job: RunningJob | None,
        name: str,
        change: Awaitable[None],
        event: str,
    ) -> None:
        async def change_and_end_calls() -> None:
            await change
            await self._admission.review(MemberRef(job.name if job else NO_JOB, name))

        whose = {"job": job.name, "member": name} if job else {"site": name}
        await self._audit.after(change_and_end_calls(), event, **whose, **call.origin)

    async def _record_creation(
        self, call: Call[object], job: RunningJob, new: NewJob, **details: object
    ) -> None:
        entry: dict[str, object] = {"job": job.name, "instance": job.instance, **details}
        if sites := [m.name for m in new.members if m.identity and m.standing != "evicted"]:
            entry["sites"] = sites
        await self._audit.record("job_created", **entry, **call.origin)

    def _identity_of(self, site: str) -> str | None:
        """Reads a site's identity from the store. Where anyone may join, it needs none."""
        known = self._registry.runtime.store.identities
        identity = known.find(site) if self._admission.gate.is_open else known.named(site)
        return identity.id if identity else None

    def _warn_if_open(self) -> None:
        if self._admission.gate.is_open:
            _log.warning("a token was issued, but this service asks for none; see --credentials")

    async def _job(self, call: Call[NamesJob]) -> RunningJob:
        job = call.request.job
        return await self._registry.find(self._limits.name(job.name, "job"), job.instance)

    def _member(self, call: Call[NamesMember]) -> str:
        return self._limits.name(call.request.member, "member")


def _once(call: Call[HasRequestId], job: RunningJob, change: Operation[None]) -> Awaitable[None]:
    return job.transactions.once(requests.request_id(call.request), change)


async def _status(job: RunningJob, call: Call[object]) -> pb.JobStatus:
    return replies.job_status(await reading.status(job), call.caller)


def _after_sequence(call: Call[pb.WatchJobRequest | pb.ReadHistoryRequest]) -> int:
    return min(call.request.after_sequence, _LAST_SEQUENCE)

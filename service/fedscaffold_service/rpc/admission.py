"""Which calls may run: who makes them, what they name, and how many are open."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from fedscaffold._contract.address import Address
from fedscaffold._contract.checks import MAX_NAME_LENGTH, canonical_name, quoted
from fedscaffold._contract.credentials import NO_JOB, MemberRef
from fedscaffold.errors import FedScaffoldError, PermissionDenied, ServiceUnavailable
from fedscaffold_service.limits import Limits
from fedscaffold_service.rpc.call import Call, Context
from fedscaffold_service.security.gate import Gate
from fedscaffold_service.security.own_user import OwnUser

Audience = Literal["coordinator", "named member", "any caller", "public"]
"""Who may make a service's calls, besides the coordinator, who may make all."""

# Their replies hold no tensor and no sums. `replies.job_status` leaves out the config.
_VIEWER_CALLS = {
    *("ListJobs", "GetJob", "WatchJob", "ListMembers"),
    *("ReadHistory", "ListEvaluations", "ReadEvaluations"),
    *("CheckAccess", "ServerReflectionInfo"),
}
_REVIEW_SECONDS = 1.0
_HANG_UP_SECONDS = 0.25


@dataclass(eq=False)
class _OpenCall:
    call: Call[object]
    deadline: asyncio.Timeout
    is_lane: bool
    ended_by: FedScaffoldError | None = None


class Admission:
    def __init__(self, gate: Gate, limits: Limits, *, mutual_tls: bool) -> None:
        self.gate = gate
        self.open_calls = 0
        self._limits, self._mutual_tls = limits, mutual_tls
        self._calls: dict[MemberRef | None, set[_OpenCall]] = {}
        self._lingering: Counter[MemberRef | None] = Counter()
        self._only: tuple[OwnUser, Address] | None = None

    def admit_only(self, user: OwnUser, listening_at: Address) -> None:
        """Refuses every other user of the machine, whatever token they bring."""
        self._only = user, listening_at

    @asynccontextmanager
    async def admitted(
        self, call: Call[object], method: str, audience: Audience, *, upload: bool
    ) -> AsyncIterator[None]:
        """Reads the call's request, but not before its caller is known and has a slot."""
        if self._only is not None:
            await _check_user(call.context, *self._only)
        call.caller = caller = await self.gate.identify(*self._credentials(call.context))
        if caller.site is not None and audience not in ("named member", "any caller"):
            raise PermissionDenied("this call needs the admin token, not a site's credentials")
        if caller.is_viewer and method not in _VIEWER_CALLS:
            raise PermissionDenied("the viewer token reads only status, history and evaluations")
        if audience == "any caller":  # such calls run no transaction that would check it
            await self.gate.verify(caller)
        if self.open_calls >= (most := self._limits.max_streams):
            # UNAVAILABLE, which sites retry, since slots come free.
            raise ServiceUnavailable(f"the service has its --max-streams of {most} calls open")
        opened = _OpenCall(call, asyncio.timeout(None), is_lane=method == "OpenLane")
        self._check_share(caller.site, opened)
        self._add_call(opened)
        try:
            async with opened.deadline:
                await call.read_request(upload=upload)
                if audience == "named member":
                    await self._check_names(opened)
                yield
        except TimeoutError:
            if opened.ended_by is None:
                raise
            raise opened.ended_by from None
        except FedScaffoldError:
            # Another replica may have revoked it, and a refusal can come before any transaction.
            if call.caller.site is not None:
                self.gate.forget(call.caller.site)
            raise
        finally:
            self._remove_call(opened)

    @contextmanager
    def lingering(self, site: MemberRef | None) -> Iterator[None]:
        """Counts a stalled download, whose last chunk gRPC keeps until the peer reads it or goes.

        The call's slot is free by then, but it still counts against its site's own share.
        """
        self._lingering[site] += 1
        try:
            yield
        finally:
            self._lingering -= Counter([site])

    async def review(self, site: MemberRef | None) -> None:
        """Ends the open calls, of a site or of no site, whose credentials no longer hold.

        With `NO_JOB`, those are the calls of that name in every job.
        """
        holders = [site]
        if site is not None:
            self.gate.forget(site)
            if site.job == NO_JOB:
                holders = [each for each in self._calls if each and each.member == site.member]
        await self._end_refused(each for key in holders for each in self._calls.get(key, ()))

    async def review_transfers(self) -> None:
        """Rechecks transfers, which run no transaction and so miss another replica's revocation."""
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            calls = (each for site, calls in self._calls.items() if site for each in calls)
            await self._end_refused(c for c in calls if c.call.sent or c.call.received)

    async def _end_refused(self, calls: Iterable[_OpenCall]) -> None:
        callers = {opened: opened.call.caller for opened in calls}
        refusals = await self.gate.refusals(set(callers.values()))
        for opened, caller in callers.items():
            is_open = opened in self._calls.get(opened.call.caller.site, ())
            if caller in refusals and is_open and opened.ended_by is None:
                opened.ended_by = refusals[caller]
                opened.deadline.reschedule(0)

    async def _check_names(self, opened: _OpenCall) -> None:
        """A request that has no such fields names nobody, and so is refused."""
        call = opened.call
        job = getattr(getattr(call.request, "job", None), "name", "")
        names = (job, getattr(call.request, "member", ""))
        # No name is so long, and normalizing one can take time in the square of its length.
        named = MemberRef(*(canonical_name(name[: MAX_NAME_LENGTH + 1]) for name in names))
        caller = await self.gate.in_job(call.caller, named.job)
        if (site := caller.site) is not None and site != named:
            of_job = "" if site.job == NO_JOB else f" of job {quoted(site.job)}"
            raise PermissionDenied(
                f"these credentials admit only member {quoted(site.member)}{of_job}"
            )
        if caller is not call.caller:  # an identity has a share of the slots in each of its jobs
            self._check_share(site, opened)
            self._remove_call(opened)
            call.caller = caller
            self._add_call(opened)

    def _add_call(self, opened: _OpenCall) -> None:
        self._calls.setdefault(opened.call.caller.site, set()).add(opened)
        self.open_calls += 1

    def _remove_call(self, opened: _OpenCall) -> None:
        site = opened.call.caller.site
        self._calls[site].remove(opened)
        if not self._calls[site]:
            del self._calls[site]
        self.open_calls -= 1

    def _credentials(self, context: Context) -> tuple[str | None, bytes | None]:
        metadata = context.invocation_metadata() or ()
        authorization = next((str(v) for key, v in metadata if key == "authorization"), None)
        if not self._mutual_tls:
            return authorization, None
        return authorization, next(iter(context.auth_context().get("x509_pem_cert", ())), None)

    def _check_share(self, site: MemberRef | None, opened: _OpenCall) -> None:
        # Lanes are counted apart, so that they never crowd out the upload that they serve.
        if site is None:
            return
        count = sum(each.is_lane == opened.is_lane for each in self._calls.get(site, ()))
        if opened.is_lane:
            flag, most = "--max-lanes", self._limits.max_lanes
        else:
            flag, most = "--max-site-streams", self._limits.max_site_streams
            count += self._lingering[site]
        if count >= most:
            raise ServiceUnavailable(
                f"member {quoted(site.member)} has its {flag} of {most} calls open"
            )


async def _check_user(context: Context, user: OwnUser, server: Address) -> None:
    client = Address.parse(unquote(context.peer()).partition(":")[2])
    if server.host == "localhost":
        server = Address("::1" if ":" in client.host else "127.0.0.1", server.port)
    if not await user.owns(client, server):
        # Nobody holds a closed connection. gRPC soon cancels its calls, which are no refusals.
        await asyncio.sleep(_HANG_UP_SECONDS)
        raise PermissionDenied(
            "this service has no tokens, so it answers only the user of its machine who started "
            "it; run this program as that user, or run `fedscaffold serve` with --credentials "
            "from `fedscaffold init`, or with --insecure to let every user in"
        )

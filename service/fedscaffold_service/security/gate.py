"""Turns a call's token or certificate into a `Caller`, before its request is read."""

import asyncio
import functools
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal
from weakref import WeakKeyDictionary

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.credentials import MAX_TOKEN_LENGTH, NO_JOB, MemberRef
from fedscaffold.errors import (
    FedScaffoldError,
    JobNotFound,
    PermissionDenied,
    ServiceUnavailable,
    Unauthenticated,
)
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.rules import membership
from fedscaffold_service.rules.records import Identity
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.security import tokens


def _bad_token() -> Unauthenticated:
    """One message for every cause, so that a stranger learns no job's or member's name."""
    return Unauthenticated(
        "the token is not valid: it is mistyped, revoked or replaced, "
        "or its member was evicted or its job deleted"
    )


def _not_admitted(site: MemberRef) -> PermissionDenied:
    """The same whether the job exists or not, so that a site learns no other job's name."""
    return PermissionDenied(
        f"no job named {quoted(site.job)} admits site {quoted(site.member)}; check the name, or "
        "have the coordinator add the site to the job"
    )


@dataclass(frozen=True)
class Caller:
    """Who makes a call. With the proof "none", anyone may be the coordinator.

    An identity's `site` has `NO_JOB` until its request has named one.
    """

    proof: Literal["token", "identity", "certificate", "none"]
    site: MemberRef | None = None
    token_hash: str = field(default="", repr=False)
    is_viewer: bool = False
    identity: str | None = None

    @property
    def role(self) -> Literal["coordinator", "viewer", "site"]:
        return "site" if self.site else "viewer" if self.is_viewer else "coordinator"

    def check(self, state: JobState) -> None:
        """Runs in each of a call's transactions, so no revoked site changes anything."""
        if self.site is None:
            return
        member = state.members.get(self.site.member)
        if self.proof == "token":
            if member is None or not tokens.matches(self.token_hash, member.token_hash):
                raise _bad_token()
        elif self.proof == "identity":
            if member is None or member.identity != self.identity:
                raise _not_admitted(self.site)
            if tokens.matches(self.token_hash, member.ended_identity_hash):
                raise _bad_token()
        if member is not None:
            membership.check_not_evicted(state, member.name)


_ANYONE = Caller("none")


class Gate:
    """Identifies callers. With no admin token it asks for none, yet still checks a site's."""

    def __init__(
        self, registry: Registry, admin: tokens.RoleToken | None, viewer: tokens.RoleToken | None
    ) -> None:
        self.is_open = admin is None
        self._registry, self._admin, self._viewer = registry, admin, viewer
        self._query, self._identities = registry.runtime.query, registry.runtime.store.identities
        # The callers that passed before, which spares a transaction at the start of each call.
        # It grants nothing: `Caller.check` runs again in the call's own transactions.
        self._seen: WeakKeyDictionary[RunningJob, dict[str, Caller]] = WeakKeyDictionary()

    async def identify(self, authorization: str | None, certificate: bytes | None) -> Caller:
        certified = None if certificate is None else _site_of(certificate)
        if authorization is not None:
            caller = await self._bearer(authorization)
        elif certified is not None:
            caller = Caller("certificate", certified)
        elif self.is_open:
            return _ANYONE
        else:
            raise Unauthenticated("the service requires a token, and none was given")
        await self.verify(caller, afresh=False)
        if certified is not None:
            caller = await self.in_job(caller, certified.job)
            if certified != caller.site:
                raise PermissionDenied(
                    "the client certificate and the token name different callers"
                )
        return caller

    async def in_job(self, caller: Caller, job: str) -> Caller:
        """An identity as the member of a job that admits it. Any other caller stays as it is."""
        if caller.site is None or caller.site.job != NO_JOB or job == NO_JOB:
            return caller
        job = self._registry.runtime.limits.name(job, "job")
        caller = replace(caller, site=MemberRef(job, caller.site.member))
        await self.verify(caller, afresh=False)
        return caller

    async def verify(self, caller: Caller, *, afresh: bool = True) -> None:
        """Against its role's token or its job. `identify` has checked an identity's token."""
        if (site := caller.site) is None:
            expected = self._viewer if caller.is_viewer else self._admin
            if expected is not None and not expected.matches(caller.token_hash):
                raise _bad_token()
        elif site.job != NO_JOB:
            await self._verify_in_job(caller, site, afresh)

    async def refusals(self, callers: Set[Caller]) -> dict[Caller, FedScaffoldError]:
        """Those whose credentials no longer hold. A fault of the store's refuses nobody."""
        identities = None
        if any(caller.identity for caller in callers):
            with suppress(ServiceUnavailable):
                identities = await self._query(self._identities.all)
        found: dict[Caller, FedScaffoldError] = {}

        async def look_at(caller: Caller) -> None:
            try:
                if identities is not None and caller.identity and caller.site:
                    _identity_id(identities.get(caller.site.member), caller.token_hash)
                await self.verify(caller)
            except (Unauthenticated, PermissionDenied, JobNotFound) as refusal:
                found[caller] = refusal
            except FedScaffoldError:
                pass

        await asyncio.gather(*map(look_at, callers))  # together, so that they can share a commit
        return found

    def forget(self, site: MemberRef) -> None:
        """Has the site's next call verified afresh."""
        for job, seen in self._seen.items():
            if job.name == site.job:
                seen.pop(site.member, None)

    async def _verify_in_job(self, caller: Caller, site: MemberRef, afresh: bool) -> None:
        try:
            job = await self._registry.find(site.job)
            seen = self._seen.setdefault(job, {})
            if afresh or seen.get(site.member) != caller:
                await job.transactions.run(lambda state, _: caller.check(state))
                seen[site.member] = caller
        except JobNotFound:
            if caller.proof == "certificate":
                raise
            raise (_not_admitted(site) if caller.identity else _bad_token()) from None

    async def _bearer(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or len(token) > MAX_TOKEN_LENGTH:
            raise Unauthenticated("the authorization metadata must be 'Bearer TOKEN'")
        site, token_hash = tokens.claimed_site(token := token.strip()), tokens.hash_of(token)
        if site is None and self.is_open:
            return _ANYONE
        if site is not None and site.job == NO_JOB:
            stored = await self._query(lambda: self._identities.find(site.member))
            return Caller("identity", site, token_hash, identity=_identity_id(stored, token_hash))
        is_viewer = self._viewer is not None and self._viewer.matches(token_hash)
        return Caller("token", site, token_hash, is_viewer)


def _identity_id(stored: Identity | None, token_hash: str) -> str:
    if stored is None or not tokens.matches(token_hash, stored.token_hash):
        raise _bad_token()
    return stored.id


@functools.lru_cache(4096)
def _site_of(certificate: bytes) -> MemberRef | None:
    from fedscaffold_service.security.certificates import site_of

    return site_of(certificate)

"""Gives, ends and lists the sites' identities, across all jobs."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from fedscaffold.errors import JobNotFound
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.rules import membership
from fedscaffold_service.rules.records import Identity
from fedscaffold_service.rules.state import JobState


async def issue(registry: Registry, name: str, token_hash: str) -> None:
    runtime = registry.runtime
    identities, now = runtime.store.identities, runtime.clock()
    await _tell_jobs(registry, await runtime.query(lambda: identities.issue(name, token_hash, now)))


async def revoke(registry: Registry, name: str) -> None:
    runtime = registry.runtime
    await _tell_jobs(registry, await runtime.query(lambda: runtime.store.identities.revoke(name)))


async def with_their_jobs(registry: Registry) -> list[tuple[Identity, list[str]]]:
    """Each identity, and the names of the jobs that admit it."""
    known = await registry.runtime.query(registry.runtime.store.identities.all)

    def admitted(state: JobState, now: float) -> list[str]:
        return [name for name, identity in known.items() if membership.admits(state, identity)]

    jobs = defaultdict(list)
    for job in await registry.all():
        with suppress(JobNotFound):
            for name in await job.transactions.run(admitted):
                jobs[name].append(job.name)
    return [(identity, jobs[name]) for name, identity in known.items()]


async def _tell_jobs(registry: Registry, identity: Identity) -> None:
    """Stops the old token's calls that are under way. The store already refuses its new ones."""

    async def tell(job: RunningJob) -> None:
        with suppress(JobNotFound):
            await job.transactions.run(
                lambda state, _: membership.end_identity_token(state, identity)
            )

    if identity.ended_hash is not None:
        await asyncio.gather(*map(tell, await registry.all()))

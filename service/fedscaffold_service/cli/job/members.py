"""`member list`, `member enroll` and `member evict`."""

from typing import Annotated

import typer

from fedscaffold import JobStatus
from fedscaffold_service.cli.connecting import MemberName, NamedJob
from fedscaffold_service.cli.output import AsJson, print_json, print_table, say


def list_members(job: NamedJob, as_json: AsJson = False) -> None:
    """List a job's members."""
    status = job.status()
    if as_json:
        print_json(list(status.members.values()))
    else:
        print_members(status)


def enroll(
    job: NamedJob,
    member: MemberName,
    examples: Annotated[
        int | None, typer.Option(metavar="N", help="Its weight: the rows of its data.")
    ] = None,
) -> None:
    """Enrol a member ahead of its site, or let an evicted one back in."""
    job.enroll(member, examples=examples)
    say(f"{member} is enrolled in job {job.name}.")


def evict(job: NamedJob, member: MemberName) -> None:
    """Take a member and its variate out of a job until it is enrolled again."""
    job.evict(member)
    say(f"{member} is evicted from job {job.name}.")


def print_members(status: JobStatus) -> None:
    if not status.members:
        say("No members yet.")
        return
    awaited = set(status.waiting_for)
    print_table(
        (
            *("member", "state", "present", "awaited", "examples"),
            *("counted rounds", "variate age", "missed rounds", "epsilon", "delta"),
        ),
        (
            (
                *(member.name, member.state, member.present, member.name in awaited),
                *(member.examples, member.counted_rounds, member.variate_age, member.missed_rounds),
                member.privacy and member.privacy.epsilon,
                member.privacy and member.privacy.delta,
            )
            for member in status.members.values()
        ),
    )

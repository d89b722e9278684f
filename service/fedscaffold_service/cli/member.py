"""`member list`, `member enroll` and `member evict`."""

from typing import Annotated

import typer

from fedscaffold import Coordinator, JobStatus
from fedscaffold_service.cli.arguments import JobName
from fedscaffold_service.cli.connecting import connected
from fedscaffold_service.cli.output import AsJson, print_json, print_table, say

MemberName = Annotated[str, typer.Argument(metavar="MEMBER", help="The member's name.")]


@connected
def list_members(coordinator: Coordinator, name: JobName, as_json: AsJson = False) -> None:
    """List a job's members."""
    status = coordinator.job(name).status()
    if as_json:
        print_json(list(status.members.values()))
    else:
        print_members(status)


@connected
def enroll(
    coordinator: Coordinator,
    name: JobName,
    member: MemberName,
    examples: Annotated[
        int | None, typer.Option(metavar="N", help="Its weight, in a job weighted by examples.")
    ] = None,
) -> None:
    """Enrol a member ahead of its site, or let an evicted one back in."""
    coordinator.job(name).enroll(member, examples=examples)
    say(f"{member} is enrolled in job {name}.")


@connected
def evict(coordinator: Coordinator, name: JobName, member: MemberName) -> None:
    """Take a member and its variate out of a job until it is enrolled again."""
    coordinator.job(name).evict(member)
    say(f"{member} is evicted from job {name}.")


def print_members(status: JobStatus) -> None:
    if not status.members:
        say("No members yet.")
        return
    awaited = set(status.waiting_for)
    print_table(
        (
            *("member", "state", "present", "awaited", "examples"),
            *("variate age", "missed rounds", "epsilon", "delta"),
        ),
        (
            (
                *(member.name, member.state, member.present, member.name in awaited),
                *(member.examples, member.variate_age, member.missed_rounds),
                member.privacy and member.privacy.epsilon,
                member.privacy and member.privacy.delta,
            )
            for member in status.members.values()
        ),
    )

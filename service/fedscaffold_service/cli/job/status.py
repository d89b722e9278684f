"""`job list`, `job status` and `member list`: what jobs are doing now."""

import json
from collections.abc import Iterator
from contextlib import suppress

from fedscaffold import JobNotFound, JobStatus
from fedscaffold._contract.checks import ranges
from fedscaffold._contract.options import changed_options
from fedscaffold_service.cli.connecting import Connected, NamedJob
from fedscaffold_service.cli.output import AsJson, local_time, print_json, print_table, say

_MOST_NAMED = 10


def list_jobs(coordinator: Connected, as_json: AsJson = False) -> None:
    """List the service's jobs."""
    statuses = []
    for job in coordinator.jobs():
        with suppress(JobNotFound):  # deleted since it was listed
            statuses.append(job.status())
    if as_json:
        print_json(statuses)
    elif not statuses:
        say("No jobs yet.")
    else:
        print_table(
            ("job", "state", "algorithm", "rounds done", "present", "created"),
            (
                (
                    *(each.name, each.state, each.options.algorithm, rounds_done(each)),
                    *(f"{each.present} of {each.enrolled}", local_time(each.created_at)),
                )
                for each in statuses
            ),
        )


def show_status(job: NamedJob, as_json: AsJson = False) -> None:
    """Show a job's state, whom it waits for, and its members."""
    status = job.status()
    if as_json:
        print_json(status)
        return
    for label, text in _facts(status):
        say(f"{label:<13}{text}")
    say()
    _print_members(status)


def list_members(job: NamedJob, as_json: AsJson = False) -> None:
    """List a job's members."""
    status = job.status()
    if as_json:
        print_json(list(status.members.values()))
    else:
        _print_members(status)


def rounds_done(status: JobStatus) -> str:
    """A rollback adds a model, also to a job that has had all its rounds."""
    planned = status.options.rounds
    return str(status.model) if planned is None else f"{min(status.model, planned)} of {planned}"


def state_line(status: JobStatus) -> str:
    if status.detail.startswith(status.state):
        return status.detail
    return ": ".join(filter(None, (status.state, status.detail)))


def _facts(status: JobStatus) -> Iterator[tuple[str, str]]:
    yield "job", status.name
    yield "state", state_line(status)
    yield "rounds done", rounds_done(status)
    if status.round is not None:
        updates = f"{status.submitted} of {status.invited} updates in"
        yield "open round", f"{status.round} (attempt {status.attempt}), {updates}"
    if status.waiting_for:
        more = ", and more below" if len(status.waiting_for) > _MOST_NAMED else ""
        yield "waiting for", ", ".join(status.waiting_for[:_MOST_NAMED]) + more
    yield "members", f"{status.enrolled} enrolled, {status.present} present"
    yield "kept models", ranges(status.kept_models)
    if status.best_model is not None:
        yield "best model", str(status.best_model)
    elif status.options.keep_best is not None:
        yield "best model", f"none: no kept model has the metric {status.options.keep_best[0]!r}"
    changed = changed_options(status.options).items()
    options = ", ".join(f"{name}={json.dumps(v, ensure_ascii=False)}" for name, v in changed)
    yield "options", options or "the defaults"


def _print_members(status: JobStatus) -> None:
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

"""`job list`, `job status` and `member list`: what jobs are doing now."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fedscaffold import JobNotFound, JobStatus
from fedscaffold._contract.checks import ranges
from fedscaffold._contract.options import changed_options
from fedscaffold._tooling import connection_of, statuses_of
from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.cli.connecting import Connected, NamedJob
from fedscaffold_service.cli.output import AsJson, local_time, print_json, print_table, say, warn
from fedscaffold_service.report import words
from fedscaffold_service.report.job_pages import headline_results
from fedscaffold_service.report.sites import SiteStanding, standings, to_look_at, to_look_at_in_list
from fedscaffold_service.report.timeline import Timeline

_MOST_NAMED = 20


def list_jobs(coordinator: Connected, as_json: AsJson = False) -> None:
    """List the service's jobs."""
    if as_json:
        with_members = []
        for job in coordinator.jobs():
            with suppress(JobNotFound):  # deleted since it was listed
                with_members.append(job.status())
        print_json(with_members)
    elif not (statuses := statuses_of(coordinator)):
        say("No jobs yet.")
    else:
        connection_of(coordinator).retry_timeout, rows = 0, []
        for each in statuses:
            state = words.situation(each, time.time(), to_look_at_in_list(coordinator, each)).state
            progress = words.rounds_done(each), words.connected(each), local_time(each.created_at)
            rows.append((each.name, state, words.method(each), *progress))
        print_table(("job", "state", "method", "rounds done", "present", "created"), rows)


def show_status(job: NamedJob, as_json: AsJson = False) -> None:
    """Show a job's state, what is wrong, its latest results and its members."""
    status, timeline = job.status(), None
    if as_json:
        print_json(status)
        return
    connection_of(job).retry_timeout = 0
    try:
        timeline = Timeline.read(job, "recent")
        status = timeline.status
    except (StorageError, CorruptData) as error:  # a full or damaged disk must not hide the status
        warn(f"the job's results cannot be read: {error}")
    for label, text in _facts(status, timeline):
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


def state_line(status: JobStatus) -> str:
    if status.detail.startswith(status.state):
        return status.detail
    return ": ".join(filter(None, (status.state, status.detail)))


def concerns(sites: Sequence[SiteStanding]) -> list[str]:
    """A line for each site to look at."""
    found = [f"{s.name}: {' '.join(s.concerns)}" for s in sites if s.concerns]
    rest = len(found) - _MOST_NAMED
    return found[:_MOST_NAMED] + [f"{rest:,} more, which `job report` lists"] * (rest > 0)


def _facts(status: JobStatus, timeline: Timeline | None) -> Iterator[tuple[str, str]]:
    sites = standings(timeline) if timeline else []
    situation = words.situation(status, time.time(), to_look_at(sites))
    yield "job", status.name
    yield "state", situation.state
    yield from (("", text) for text in situation.sentences)
    yield from (("look at", line) for line in concerns(sites))
    if status.since:
        yield "since", local_time(status.since)
    yield "rounds done", words.rounds_done(status)
    if status.round is not None:
        yield "open round", f"{status.round} (attempt {status.attempt})"
    yield "connected", words.connected(status)
    for title, result in headline_results(timeline) if timeline else ():
        yield "result", f"{title} {words.figure(result, status.member_count)}"
    yield "method", f"{words.algorithm(status)}. {words.masks(status)}"
    yield "kept models", ranges(status.kept_models)
    if status.best_model is not None:
        yield "best model", str(status.best_model)
    elif status.options.keep_best is not None:
        yield "best model", f"none: no kept model has the metric {status.options.keep_best[0]!r}"
    changed = changed_options(status.options)
    changed.pop("algorithm", None)
    config = changed.pop("config", {})  # the SDK's own entries can list a table's every column
    if own := {key: value for key, value in config.items() if not key.startswith("fedscaffold.")}:
        changed["config"] = own
    options = ", ".join(
        f"{name}={json.dumps(v, ensure_ascii=False)}" for name, v in changed.items()
    )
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
                *(member.name, "left" if member.left else member.state, member.present),
                *(member.name in awaited, member.examples, member.counted_rounds),
                *(member.variate_age, member.missed_rounds),
                member.privacy and member.privacy.epsilon,
                member.privacy and member.privacy.delta,
            )
            for member in status.members.values()
        ),
    )

"""How each site of a job stands, and which ones need attention."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fedscaffold import Coordinator, JobNotFound, JobStatus, MemberStatus
from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.report import words
from fedscaffold_service.report.metrics import Shortfall, shortfalls
from fedscaffold_service.report.timeline import RECENT_MODELS, SiteCounts, Timeline

_WORRYING_MISSES = 3


@dataclass(frozen=True)
class SiteStanding:
    name: str
    member: MemberStatus
    whereabouts: str
    counts: SiteCounts
    results: dict[str, tuple[int, float]]
    """For each evaluation metric, the last round that has it and was not undone, and the value."""
    tested: tuple[int, float] | None
    """The last of those rounds, and its rows."""
    drift: float | None
    shortfalls: Sequence[Shortfall]
    is_missing: bool
    concerns: list[str]
    """A sentence for each reason to look at it."""


def standings(timeline: Timeline) -> list[SiteStanding]:
    """Every member's standing: first those that need attention, and the rest by name."""
    status, hidden = timeline.status, timeline.undone.rounds | timeline.unsettled
    latest = {metric: each.latest_of_sites(hidden) for metric, each in timeline.evaluation.items()}
    tests = timeline.test_rows.latest_of_sites(hidden)
    drifts = timeline.drift.latest_of_sites(timeline.undone.rounds)
    models = sorted(n for n, sites in timeline.evaluators.items() if sites and n not in hidden)
    # Results from early in a job say little about how a site would do now.
    recent = [n for n in models[1 - RECENT_MODELS :] if 2 * n > models[-1] or n == models[-1]]
    weak = {n: _shortfalls(timeline, n) for n in recent}
    missing = set(_missing(timeline))
    is_tested = status.state == "finished" and not status.options.manual and status.model in weak
    found = []
    for name, member in status.members.items():
        tested = tests.get(name)
        short = weak.get(tested[0], {}).get(name, []) if tested else []
        concerns = [*words.troubles(member), *map(words.falls_short, short[:2])]
        only_tests = member.evaluates_only or status.options.rounds == 0
        is_untested = tested[0] < status.model if tested else only_tests
        if is_missing := name in missing:
            concerns.append(words.missing(member))
        elif is_tested and member.state == "enrolled" and is_untested:
            is_missing = True
            concerns.append("It did not test the final model.")
        found.append(
            SiteStanding(
                name,
                member,
                words.whereabouts(member, status, is_missing),
                timeline.counts.get(name, SiteCounts()),
                {metric: sites[name] for metric, sites in latest.items() if name in sites},
                tested,
                drifts[name][1] if name in drifts else None,
                short,
                is_missing,
                concerns,
            )
        )
    return sorted(found, key=lambda site: (not site.shortfalls, not site.concerns, site.name))


def to_look_at(sites: Sequence[SiteStanding]) -> list[str]:
    return [site.name for site in sites if site.concerns]


def to_look_at_in_list(coordinator: Coordinator, status: JobStatus) -> list[str]:
    """For a list of jobs, which reads a job's results only where they can change its state."""
    if status.state == "finished" and not status.problems:
        with suppress(JobNotFound, StorageError, CorruptData):  # one job must not hide the rest
            return to_look_at(standings(Timeline.read(coordinator.job(status.name), "recent")))
    return []


def _shortfalls(timeline: Timeline, model: int) -> dict[str, list[Shortfall]]:
    status = timeline.status
    results = {metric: series.at(model) for metric, series in timeline.evaluation.items()}
    is_final = model == status.model == status.options.rounds or (
        status.state == "finished" and model == status.model > 0
    )
    rows, keep_best = timeline.test_rows.at(model), status.options.keep_best
    return shortfalls(model, results, rows, keep_best, is_final=is_final)


def _missing(timeline: Timeline) -> Iterator[str]:
    """The members that the job goes on without, or ended without, and that did not choose so."""
    status = timeline.status
    last = next((each.summary for each in reversed(timeline.attempts) if each.counted), None)
    lacked = {*last.participants, *last.unavailable} if last else set()
    for name, member in status.members.items():
        if member.left or member.state == "evicted":
            continue
        is_gone = name in lacked and (status.state == "finished" or not member.present)
        if is_gone or member.state == "retired" or member.missed_rounds >= _WORRYING_MISSES:
            yield name

"""The pages about jobs: the list, one job, and several side by side."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fedscaffold import JobStatus
from fedscaffold_service.report import words
from fedscaffold_service.report.charts import Chart
from fedscaffold_service.report.job_charts import (
    MOST_DRAWN_SITES,
    SiteCharts,
    effort_charts,
    overall_chart,
)
from fedscaffold_service.report.metrics import (
    Meaning,
    Result,
    Source,
    importance,
    meaning_of,
    overall_results,
)
from fedscaffold_service.report.page import Page
from fedscaffold_service.report.series import Series
from fedscaffold_service.report.sites import standings, to_look_at
from fedscaffold_service.report.timeline import Timeline

_MOST_LISTED_SITES = 1000
_HEADLINE_METRICS = 2
_LIVE_ATTEMPTS = 20
_MOST_LISTED_SEATS = 50_000


@dataclass(frozen=True)
class Focus:
    """What a visitor of the live page has chosen."""

    site: str | None = None
    last_attempt: int | None = None
    """Where the list of rounds starts, counted from the job's first attempt."""


def list_page(statuses: Sequence[JobStatus], sites: Mapping[str, Sequence[str]]) -> Page:
    """`sites` has those to look at, for each job whose results have been read."""
    page = Page("Jobs", incomplete=len(sites) < len(statuses))
    newest = sorted(statuses, key=lambda each: -each.created_at)
    page.add("jobs", jobs=newest, sites=sites, now=time.time())
    return page


def job_page(timeline: Timeline, focus: Focus | None = None, more: Sequence[Chart] = ()) -> Page:
    """A job's page. Without a `focus` it is for a file, so it has no links and more rounds."""
    status, sites, now = timeline.status, standings(timeline), time.time()
    tests = timeline.meanings(timeline.evaluation)
    charts = SiteCharts(timeline, sites, focus.site if focus else None)
    situation = words.situation(status, now, to_look_at(sites))
    title = f"{situation.state}: " * (situation.tone in ("warning", "bad")) + status.name
    page = Page(title, incomplete=not timeline.complete)
    shared = {"status": status, "focus": focus, "tests": tests, "timeline": timeline}
    page.add("lead", status=status, situation=situation)
    page.add("attention", sites=[site for site in sites if site.concerns])
    page.add("progress", **shared, now=now, results=list(headline_results(timeline)))
    intro = "Each site tests the shared model on its own data."
    intro += f" The charts show {MOST_DRAWN_SITES} of the sites." * (len(sites) > MOST_DRAWN_SITES)
    drawn = [_evaluation_chart(charts, each, timeline.evaluation[k]) for k, each in tests.items()]
    page.add_charts("evaluation", "How good the model is", [*drawn, *more], intro)
    listed = sorted(sites, key=lambda site: focus is None or site.name != focus.site)
    page.add("sites", **shared, sites=listed[:_MOST_LISTED_SITES], count=len(sites))
    page.add_charts("training", "How training goes", _training_charts(timeline, charts))
    page.add_charts("effort", "Participation, time and traffic", effort_charts(timeline))
    _add_rounds(page, timeline, focus)
    left_out = sorted(timeline.metric_names.difference(timeline.training, tests))
    page.add("left_out", metrics=left_out)
    return page


def headline_results(timeline: Timeline) -> Iterator[tuple[str, Result]]:
    """The latest results by the metrics that matter most, and the best and averaged models'."""
    for metric, meaning in list(timeline.meanings(timeline.evaluation).items())[:_HEADLINE_METRICS]:
        yield from ((meaning.title, each) for each in timeline.latest(metric))
    if best := timeline.best():
        yield f"Best model's {meaning_of(best.metric).title}", best
    results = list(overall_results(timeline.average)) if timeline.average else []
    for metric, meaning in list(timeline.meanings(each.metric for each in results).items())[:1]:
        title = f"Averaged model's {meaning.title}"
        yield from ((title, each) for each in results if each.metric == metric)


def _evaluation_chart(charts: SiteCharts, meaning: Meaning, series: Series) -> Chart:
    chart = charts.chart(meaning.title, series, meaning.explanation)
    sources = {each.source for results in series.overall.values() for each in results}
    if Source.POOLED in sources:
        caveat = "“Pooled” treats the sites' patients as one group."
    elif meaning.kind == "auc" and Source.MEAN in sources:
        caveat = "The mean of sites is not the AUC of all their patients together."
    else:
        return chart
    return replace(chart, note=f"{chart.note} {caveat}")


def _training_charts(timeline: Timeline, charts: SiteCharts) -> list[Chart]:
    return [
        *(
            charts.chart(f"{each.title} in training", timeline.training[metric], each.explanation)
            for metric, each in timeline.meanings(timeline.training).items()
        ),
        charts.chart(
            "How much each site differs (drift)",
            timeline.drift,
            "How hard a site's data pulls the model away from the rest. A line far above the "
            "others can mean different patients, or a fault in the data.",
        ),
        charts.chart(
            "Privacy spent (ε)",
            timeline.epsilon,
            "A bound on what a site's updates reveal about any one record. Lower is more private.",
        ),
    ]


def _add_rounds(page: Page, timeline: Timeline, focus: Focus | None) -> None:
    attempts, count = timeline.attempts, len(timeline.attempts)
    last = max(min(focus.last_attempt or count, count), 1) if focus and count else count
    first, seats = last, 0
    while (
        first > 0 and seats < _MOST_LISTED_SEATS and not (focus and last - first == _LIVE_ATTEMPTS)
    ):
        first -= 1
        seats += attempts[first].members + 10
    names = list(timeline.site_numbers)
    rows = [(a, [names[n] for n in a.counted_sites]) for a in reversed(attempts[first:last])]
    newer = last + _LIVE_ATTEMPTS if last < count else None
    values = {"rows": rows, "undone": timeline.undone.rounds, "older": first, "newer": newer}
    page.add("rounds", status=timeline.status, focus=focus, **values)


def jobs_compared(timelines: Sequence[Timeline], gone: Sequence[str] = ()) -> Page:
    """Jobs side by side. `gone` names those that were asked for and do not exist."""
    page = Page("Jobs compared", incomplete=not all(each.complete for each in timelines))
    tests = sorted({metric for each in timelines for metric in each.evaluation}, key=importance)
    titles = [meaning_of(metric).title for metric in tests]
    columns = ["Job", "State", "Method", "Rounds done", "Sites", *titles, "Sites to look at"]
    rows = [_comparison_row(timeline, tests) for timeline in timelines]
    notes = [f"There is no job {name}. It may have been deleted." for name in gone]
    if any(timeline.undone.spans for timeline in timelines):
        notes.append("Rounds that a rollback undid are left out.")
    page.add("comparison", title=page.title, notes=notes, tables=[("", columns, rows)])
    charts = [
        *_compared(timelines, [each.evaluation for each in timelines], ""),
        *_compared(timelines, [each.training for each in timelines], " in training"),
    ]
    page.add_charts("curves", "Round by round", charts)
    return page


def _compared(
    timelines: Sequence[Timeline], series: Sequence[dict[str, Series]], suffix: str
) -> Iterator[Chart]:
    """A chart for each metric and source. A job keeps its colour in one that it is not in."""
    for metric in sorted({metric for each in series for metric in each}, key=importance):
        found = [
            (timeline.status, timeline.results(own[metric]) if metric in own else {})
            for timeline, own in zip(timelines, series, strict=True)
        ]
        for source in Source:
            curves = {s.name: (results.get(source, ()), s.member_count) for s, results in found}
            yield overall_chart(f"{meaning_of(metric).title}{suffix}, {source}", curves)


def _comparison_row(timeline: Timeline, tests: Sequence[str]) -> list[object]:
    status, members = timeline.status, timeline.status.member_count
    figures = ([words.figure(each, members) for each in timeline.latest(m)] for m in tests)
    sites = to_look_at(standings(timeline))
    return [
        *(status.name, words.situation(status, time.time(), sites).state, words.method(status)),
        *(words.rounds_done(status), members, *("; ".join(each) or None for each in figures)),
        words.names(sites) or "none",
    ]

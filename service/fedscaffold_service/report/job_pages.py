"""The pages about jobs: the list, one job, and several side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fedscaffold import JobStatus
from fedscaffold_service.report.amounts import byte_unit
from fedscaffold_service.report.charts import Chart, Points
from fedscaffold_service.report.metrics import (
    Meaning,
    Result,
    Source,
    importance,
    meaning_of,
    overall_results,
)
from fedscaffold_service.report.page import Page, comparison_page
from fedscaffold_service.report.series import Series, thinned
from fedscaffold_service.report.sites import MOST_DRAWN_SITES, SiteCharts, meanings_of, standings
from fedscaffold_service.report.timeline import Timeline

_MOST_LISTED_SITES = 1000
_HEADLINE_METRICS = 2
_LIVE_ATTEMPTS = 20
_MOST_LISTED_SEATS = 50_000
_ALGORITHMS = {"scaffold": "SCAFFOLD", "fedavg": "FedAvg"}
_STATES = {
    "waiting": "Waiting to start",
    "running": "Training",
    "evaluating": "Final test",
    "finished": "Finished",
    "failed": "Stopped by a problem",
}


@dataclass(frozen=True)
class Focus:
    """What a visitor of the live page has chosen."""

    site: str | None = None
    last_attempt: int | None = None
    """Where the list of rounds starts, counted from the job's first attempt."""


def list_page(statuses: Sequence[JobStatus]) -> Page:
    page = Page("Jobs")
    newest_first = sorted(statuses, key=lambda status: -status.created_at)
    page.add("jobs", jobs=newest_first, states=_STATES, algorithms=_ALGORITHMS)
    return page


def job_page(timeline: Timeline, focus: Focus | None = None) -> Page:
    """A job's page. Without a `focus` it is for a file, so it has no links and more rounds."""
    status, sites = timeline.status, standings(timeline)
    tests = meanings_of(timeline, timeline.evaluation)
    charts = SiteCharts(sites, timeline.undone.spans, focus.site if focus else None)
    page = Page(status.name, incomplete=not timeline.complete)
    shared = {"status": status, "focus": focus, "tests": tests}
    page.add(
        "progress",
        **shared,
        states=_STATES,
        algorithms=_ALGORITHMS,
        attempts=timeline.attempts,
        complete=timeline.complete,
        average=_results_of_average(timeline),
        results=list(_latest_results(timeline, list(tests)[:_HEADLINE_METRICS])),
        undone=timeline.undone.spans,
    )
    page.add("attention", **shared, sites=[site for site in sites if site.flagged])
    crowd = f" The charts show {MOST_DRAWN_SITES} of the sites." * (len(sites) > MOST_DRAWN_SITES)
    page.add_charts(
        "evaluation",
        "How good the model is",
        [_evaluation_chart(charts, each, timeline.evaluation[k]) for k, each in tests.items()],
        f"Each site tests the shared model on its own data.{crowd}",
    )
    listed = sorted(sites, key=lambda site: focus is None or site.name != focus.site)
    page.add("sites", **shared, sites=listed[:_MOST_LISTED_SITES], count=len(sites))
    page.add_charts("training", "How training goes", _training_charts(timeline, charts))
    page.add_charts("effort", "Participation, time and traffic", _effort_charts(timeline))
    _add_rounds(page, timeline, focus)
    if left_out := sorted(timeline.metric_names.difference(timeline.training, tests)):
        page.add("left_out", metrics=left_out)
    return page


def _latest_results(timeline: Timeline, metrics: Sequence[str]) -> Iterator[tuple[int, Result]]:
    for metric in metrics:
        series = timeline.evaluation[metric]
        for source, (round, value) in series.latest_overall(timeline.undone.rounds).items():
            yield round, Result(metric, source, value, *series.coverage[round][source])


def _evaluation_chart(charts: SiteCharts, meaning: Meaning, series: Series) -> Chart:
    chart = charts.chart(meaning.title, series, meaning.explanation)
    if Source.POOLED in chart.lines:
        caveat = "“Pooled” treats the sites' patients as one group."
    elif meaning.kind == "auc" and Source.MEAN in chart.lines:
        caveat = "The mean of sites is not the AUC of all their patients together."
    else:
        return chart
    return replace(chart, note=f"{chart.note} {caveat}")


def _results_of_average(timeline: Timeline) -> list[tuple[str, Result]]:
    """The averaged model's results by its most important metric."""
    results = list(overall_results(timeline.average)) if timeline.average else []
    keep_best = timeline.status.options.keep_best
    first = min((r.metric for r in results), key=lambda m: importance(m, keep_best), default="")
    return [(meaning_of(first).title, each) for each in results if each.metric == first]


def _training_charts(timeline: Timeline, charts: SiteCharts) -> list[Chart]:
    return [
        *(
            charts.chart(f"{each.title} in training", timeline.training[metric], each.explanation)
            for metric, each in meanings_of(timeline, timeline.training).items()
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


def participation(timeline: Timeline) -> dict[str, Points]:
    rounds = timeline.trained.items()
    asked = {n: len(each.counted) + len(each.summary.participants) for n, each in rounds}
    return {"asked": thinned(asked), "took part": thinned({n: len(a.counted) for n, a in rounds})}


def _effort_charts(timeline: Timeline) -> list[Chart]:
    rounds = timeline.trained.items()
    seconds = {n: each.summary.closed_at - each.summary.opened_at for n, each in rounds}
    unit, size = byte_unit(max((each.bytes_moved for _, each in rounds), default=0))
    traffic = {n: each.bytes_moved / size for n, each in rounds}
    return [
        Chart("Sites in each round", participation(timeline)),
        Chart("Time for each round", {"seconds": thinned(seconds)}),
        Chart("Network traffic in each round", {f"{unit}, all sites": thinned(traffic)}),
    ]


def _add_rounds(page: Page, timeline: Timeline, focus: Focus | None) -> None:
    attempts, count = timeline.attempts, len(timeline.attempts)
    last = max(min(focus.last_attempt or count, count), 1) if focus and count else count
    first, seats = last, 0
    while (
        first > 0 and seats < _MOST_LISTED_SEATS and not (focus and last - first == _LIVE_ATTEMPTS)
    ):
        first -= 1
        seats += len(attempts[first].counted) + len(attempts[first].summary.participants) + 10
    names = list(timeline.site_numbers)
    rows = [(a.summary, [names[n] for n in a.counted]) for a in reversed(attempts[first:last])]
    newer = last + _LIVE_ATTEMPTS if last < count else None
    values = {"rows": rows, "undone": timeline.undone.rounds, "older": first, "newer": newer}
    page.add("rounds", status=timeline.status, focus=focus, **values)


def jobs_compared(timelines: Sequence[Timeline]) -> Page:
    tests = sorted({metric for each in timelines for metric in each.evaluation}, key=importance)
    curves: defaultdict[str, dict[str, Points]] = defaultdict(dict)
    for kind, suffix in (("evaluation", ""), ("training", " in training")):
        for metric in sorted(
            {m for each in timelines for m in getattr(each, kind)}, key=importance
        ):
            for timeline in timelines:
                if series := getattr(timeline, kind).get(metric):
                    for source, points in series.overall(timeline.undone.rounds).items():
                        title = f"{meaning_of(metric).title}{suffix}, {source}"
                        curves[title][timeline.status.name] = points
    titles = [meaning_of(metric).title for metric in tests]
    columns = ["Job", "State", "Method", "Rounds done", "Sites", *titles, "Sites to look at"]
    rows = [_comparison_row(timeline, tests) for timeline in timelines]
    rolled_back = any(timeline.undone.spans for timeline in timelines)
    note = "Rounds that a rollback undid are left out." * rolled_back
    page = comparison_page("Jobs compared", columns, rows, curves, note=note)
    page.incomplete = not all(timeline.complete for timeline in timelines)
    return page


def _comparison_row(timeline: Timeline, tests: Sequence[str]) -> list[object]:
    def result(metric: str) -> str | None:
        series = timeline.evaluation.get(metric)
        latest = series.latest_overall(timeline.undone.rounds) if series else {}
        return ", ".join(f"{value:.3g} ({source})" for source, (_, value) in latest.items()) or None

    status, method = timeline.status, timeline.status.options.algorithm
    return [
        *(status.name, _STATES.get(status.state, status.state), _ALGORITHMS.get(method, method)),
        *(status.model, status.enrolled, *map(result, tests)),
        sum(site.flagged for site in standings(timeline)),
    ]

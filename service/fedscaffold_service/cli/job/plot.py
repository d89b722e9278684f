"""`job plot` and `job report`: a job's results as a picture, or as a web page in one file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fedscaffold import InvalidRequest, PermissionDenied, WrongState
from fedscaffold._contract.checks import checked_name, listed
from fedscaffold._contract.scores import CALIBRATION
from fedscaffold_service.cli.connecting import NamedJob
from fedscaffold_service.cli.output import say
from fedscaffold_service.cli.parameters import Texts, repeatable
from fedscaffold_service.report import words
from fedscaffold_service.report.charts import Chart, charts_saved_to
from fedscaffold_service.report.job_charts import (
    SiteCharts,
    calibration_chart,
    participation_chart,
    series_chart,
)
from fedscaffold_service.report.job_pages import job_page
from fedscaffold_service.report.metrics import Source
from fedscaffold_service.report.page import page_saved_to
from fedscaffold_service.report.sites import standings
from fedscaffold_service.report.timeline import Timeline

_MOST_METRICS = 7


def report(job: NamedJob, file: Annotated[Path, typer.Argument(help="Ends in .html.")]) -> None:
    """Write the dashboard's page for a job as one file."""
    with page_saved_to(file) as save:
        timeline = Timeline.read(job)
        save(job_page(timeline, more=list(_calibration(timeline))))
    say(f"Wrote {file}.")


def plot(
    job: NamedJob,
    file: Annotated[Path, typer.Argument(help="Ends in .png, .svg or .pdf.")],
    metric: Annotated[Texts, repeatable("NAME", f"Default: the first {_MOST_METRICS}.")] = None,
    sites: Annotated[bool, typer.Option("--sites", help="Draw each site's metrics too.")] = False,
) -> None:
    """Draw a job's metrics, and each member's drift, by round."""
    with charts_saved_to(file, job.name) as charts:
        wanted = [checked_name(each, "metric") for each in metric or ()]
        timeline = Timeline.read(job, "whole", wanted)
        if not timeline.trained:
            raise WrongState(f"job {job.name!r} has no finished round to plot")
        known = sorted(timeline.metric_names)
        if unknown := [each for each in wanted if each not in known]:
            raise InvalidRequest(
                f"the job has no metric {listed(unknown)}; it has {listed(known) or 'none'}"
            )
        kept = timeline.meanings(timeline.training | timeline.evaluation)
        drawn = wanted or list(kept)[:_MOST_METRICS]
        by_site = SiteCharts(timeline, standings(timeline))
        for each in drawn:
            charts += _metric_charts(timeline, each, by_site if sites else None)
        if timeline.drift.latest_of_sites():
            charts.append(by_site.chart("drift ‖cᵢ − c‖", timeline.drift))
        charts.append(participation_chart(timeline))
    left_out = [] if metric else [each for each in known if each not in drawn]
    say(f"Wrote {file}." + (f" --metric draws the others: {listed(left_out)}." if left_out else ""))


def _metric_charts(timeline: Timeline, metric: str, by_site: SiteCharts | None) -> Iterator[Chart]:
    kinds = {"training": timeline.training, "evaluation": timeline.evaluation}
    found = {kind: series[metric] for kind, series in kinds.items() if metric in series}
    if by_site is None:
        yield series_chart(timeline, metric, {f"{kind}, ": each for kind, each in found.items()})
    else:
        yield from (by_site.chart(f"{metric}, {kind}", series) for kind, series in found.items())


def _calibration(timeline: Timeline) -> Iterator[Chart]:
    """The calibration of the last model with a pooled AUC. Both come from the same totals."""
    for pooled in (each for each in timeline.latest("auc") if each.source is Source.POOLED):
        try:
            table = timeline.job.totals(pooled.model).sums.get(CALIBRATION)
        except PermissionDenied:
            say("The report has no calibration plot, since a viewer may not read those totals.")
        except WrongState as error:  # as after a site has gone
            say(f"The report has no calibration plot: {error}.")
        else:
            if table is not None and table.shape[2:] == (3,):
                yield calibration_chart(table, words.origin(pooled, timeline.status.member_count))

"""`job watch`: each round and evaluation as it comes, on the screen and in experiment trackers."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fedscaffold import FedScaffoldError, Job, JobStatus, ModelEvaluation, RoundSummary
from fedscaffold._contract.checks import printable
from fedscaffold_service.cli.connecting import NamedJob
from fedscaffold_service.cli.job.history import round_as_json
from fedscaffold_service.cli.job.status import concerns
from fedscaffold_service.cli.output import AsJson, cell, print_json, say
from fedscaffold_service.report import words
from fedscaffold_service.report.metrics import Source, overall_results, shortfalls, site_results
from fedscaffold_service.report.sites import standings
from fedscaffold_service.report.timeline import Timeline, results_of
from fedscaffold_service.report.trackers import Tracker, mlflow_tracker, tensorboard_tracker

_POLL_SECONDS = 1.0


def watch(
    job: NamedJob,
    as_json: AsJson = False,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write to a TensorBoard run in DIR.")
    ] = None,
    mlflow: Annotated[
        str | None, typer.Option(metavar="URI", help="Also write to a run on this MLflow server.")
    ] = None,
) -> None:
    """Follow a job until it finishes (exit 0) or fails (exit 1)."""
    console = Console(markup=False, emoji=False, highlight=False)
    with ExitStack() as stack:
        trackers: list[Tracker] = []
        if tensorboard is not None:
            trackers.append(stack.enter_context(tensorboard_tracker(tensorboard, job)))
        if mlflow is not None:
            trackers.append(stack.enter_context(mlflow_tracker(mlflow, job)))
        if not as_json:
            stack.enter_context(_live_status(job, console))
        status = job.status()
        members, weak = status.member_count, set[str]()
        for result in results_of(job):
            for tracker in trackers:
                tracker.add(result)
            match result:
                case RoundSummary() if as_json:
                    print_json(round_as_json(result), one_line=True)
                case RoundSummary():
                    members = max(members, result.member_count)
                    console.out(_round_line(result))
                case ModelEvaluation() if not as_json:
                    console.out(_evaluation_line(result, members))
                    lines = _weak_sites(result, status)
                    for name in sorted(lines.keys() - weak):  # once, until it has recovered
                        console.out(printable(f"look at {name}: {lines[name]}"))
                    weak = weak - result.members.keys() | lines.keys()
        timeline = Timeline.read(job, "recent")
        for tracker in trackers:
            if timeline.average:
                tracker.add(timeline.average, folder="average/")
    if not as_json:
        if timeline.average:
            say(f"averaged {_evaluation_line(timeline.average, members)}")
        for line in concerns(standings(timeline)):
            say(f"look at {line}")
        say(f"Job {job.name} has {timeline.status.detail}.")


def _status_line(status: JobStatus) -> str:
    situation = words.situation(status, time.time())
    start = f"{words.rounds_done(status)} done. {situation.state}."
    return printable(" ".join([start, *situation.sentences]))


def _weak_sites(evaluation: ModelEvaluation, status: JobStatus) -> dict[str, str]:
    rows = {name: each.examples for name, each in evaluation.members.items()}
    results, keep_best = site_results(evaluation), status.options.keep_best
    found = shortfalls(evaluation.model, results, rows, keep_best, is_final=False)
    return {name: words.falls_short(each[0]) for name, each in found.items()}


def _evaluation_line(evaluation: ModelEvaluation, members: int) -> str:
    """A figure that covers other sites or rows than the rest says so."""
    parts, whole = [f"model {evaluation.model}"], (len(evaluation.members), evaluation.examples)
    if evaluation.members:
        parts.append(f"evaluated by {words.coverage(*whole, members)}")
    figures: dict[Source, list[str]] = {source: [] for source in Source}
    for metric, source, value, _, sites, rows in overall_results(evaluation):
        is_odd = sites and (sites, rows) != whole
        own = f" ({words.coverage(sites, rows, members)})" if is_odd else ""
        figures[source].append(f"{metric}={cell(value)}{own}")
    parts += (f"{source}: {' '.join(values)}" for source, values in figures.items() if values)
    return printable("  ".join(parts))


def _round_line(summary: RoundSummary) -> str:
    if summary.rolled_back_to is not None:
        return f"round {summary.number}  rolled back to model {summary.rolled_back_to}"
    members = summary.member_count or len(summary.participants)
    remarks = [f"{name} {why}" for name, why in words.absences(summary)]
    parts = (each for each in summary.participants.values() if each.outcome == "counted")
    remarks += (f"{each.name}: {each.reason}" for each in parts if each.reason)
    fields = [
        f"round {summary.number}",
        words.of_sites(len(summary.counted), members),
        f"{summary.closed_at - summary.opened_at:.2f} s",
        *(f"{metric}={cell(value)}" for metric, value in summary.metrics.items()),
        words.names(remarks, 20),
        words.restart(summary),
    ]
    return printable("  ".join(filter(None, fields)))


@contextmanager
def _live_status(job: Job, console: Console) -> Iterator[None]:
    """Shows the status: in a terminal as a bar, in a log as a line for each long wait."""
    progress = Progress(
        BarColumn(20),
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        console=console,
        transient=True,
        disable=not console.is_interactive,
    )
    task = progress.add_task("", total=None)
    stopped, printing = threading.Event(), threading.Lock()

    def poll() -> None:
        previous = logged = None
        with suppress(FedScaffoldError):  # the stream of rounds meets the same one, and reports it
            while not stopped.is_set():
                status = job.status()
                line = _status_line(status)
                planned = status.options.rounds
                progress.update(task, description=line, completed=status.model, total=planned)
                wait = status.model, status.detail, status.stalled  # less the time, which runs on
                with printing:
                    if progress.disable and wait == previous != logged and not stopped.is_set():
                        console.out(line)
                        logged = wait
                previous = wait
                stopped.wait(_POLL_SECONDS)

    with progress:
        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            with printing:
                stopped.set()

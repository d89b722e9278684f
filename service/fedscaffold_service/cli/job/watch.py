"""`job watch`: each round and evaluation as it comes, on the screen and in experiment trackers."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fedscaffold import FedScaffoldError, Job, ModelEvaluation, RoundSummary
from fedscaffold._contract.checks import printable
from fedscaffold_service.cli.connecting import NamedJob
from fedscaffold_service.cli.job.history import not_counted, round_as_json
from fedscaffold_service.cli.job.status import rounds_done, state_line
from fedscaffold_service.cli.output import AsJson, cell, counted, print_json, say
from fedscaffold_service.report.metrics import Source, overall_results
from fedscaffold_service.report.timeline import evaluation_of_average, results_of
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
        for result in results_of(job):
            for tracker in trackers:
                tracker.add(result)
            match result:
                case RoundSummary() if as_json:
                    print_json(round_as_json(result), one_line=True)
                case RoundSummary():
                    console.out(_round_line(result))
                case ModelEvaluation() if not as_json:
                    console.out(_evaluation_line(result))
        status = job.status()
        if average := evaluation_of_average(job, status):
            for tracker in trackers:
                tracker.add(average, folder="average/")
    if not as_json:
        if average:
            say(f"averaged {_evaluation_line(average)}")
        say(f"Job {job.name} has {status.detail}.")


def _evaluation_line(evaluation: ModelEvaluation) -> str:
    """A figure that covers other sites or rows than the rest says so."""
    parts, whole = [f"model {evaluation.model}"], (len(evaluation.members), evaluation.examples)
    if evaluation.members:
        parts.append(f"evaluated by {_coverage(*whole)}")
    figures: dict[Source, list[str]] = {source: [] for source in Source}
    for metric, source, value, sites, rows in overall_results(evaluation):
        own = f" ({_coverage(sites, rows)})" if sites and (sites, rows) != whole else ""
        figures[source].append(f"{metric}={cell(value)}{own}")
    parts += (f"{source}: {' '.join(values)}" for source, values in figures.items() if values)
    return printable("  ".join(parts))


def _coverage(sites: int, rows: int) -> str:
    return f"{counted(sites, 'site')} on {counted(rows, 'row')}"


def _round_line(summary: RoundSummary) -> str:
    if summary.rolled_back_to is not None:
        return f"round {summary.number}  rolled back to model {summary.rolled_back_to}"
    parts = [
        f"round {summary.number}",
        f"{len(summary.counted)} of {len(summary.participants)} counted",
        f"{summary.closed_at - summary.opened_at:.2f} s",
        *(f"{metric}={cell(value)}" for metric, value in summary.metrics.items()),
        not_counted(summary),
    ]
    return printable("  ".join(filter(None, parts)))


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
        previous = logged = ""
        with suppress(FedScaffoldError):  # the stream of rounds meets the same one, and reports it
            while not stopped.is_set():
                status = job.status()
                line = printable(f"{rounds_done(status)} done; {state_line(status)}")
                planned = status.options.rounds
                progress.update(task, description=line, completed=status.model, total=planned)
                with printing:
                    if progress.disable and line == previous != logged and not stopped.is_set():
                        console.out(logged := line)
                previous = line
                stopped.wait(_POLL_SECONDS)

    with progress:
        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            with printing:
                stopped.set()

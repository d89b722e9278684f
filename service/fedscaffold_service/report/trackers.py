"""Writes a job's results to TensorBoard and MLflow. A second run adds only what the first lacks."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

from fedscaffold import InvalidRequest, Job, JobFailed, ModelEvaluation, RoundSummary
from fedscaffold._contract.checks import needs_extra, quoted
from fedscaffold._tooling import reference_of
from fedscaffold.errors import ServiceUnavailable
from fedscaffold_service.report.metrics import Source, overall_results, site_results

_FOLDER_OF_SOURCE = {Source.POOLED: "pooled", Source.RECORDED: "recorded", Source.MEAN: "mean"}
# MLflow's keys have 250 characters at the most, and a file's name 255 bytes.
_LONGEST_NAME = 48
_MLFLOW_EXPERIMENT, _MLFLOW_TAG = "fedscaffold", "fedscaffold_instance"


class Tracker:
    """An experiment tracker. `steps_of` gives a key's earlier steps, and `write` adds to a step."""

    def __init__(
        self,
        steps_of: Callable[[str], Iterable[int]],
        write: Callable[[int, float, Mapping[str, float]], None],
    ) -> None:
        self._steps_of, self._write = steps_of, write
        self._written: dict[str, set[int]] = {}

    def add(self, result: RoundSummary | ModelEvaluation, folder: str = "") -> None:
        if isinstance(result, RoundSummary):
            step, when, values = result.number, result.closed_at, dict(_of_round(result))
        else:
            step, when, values = result.model, time.time(), dict(_of_evaluation(result))
        values = {folder + key: value for key, value in values.items()}
        for key in values.keys() - self._written.keys():
            self._written[key] = set(self._steps_of(key))
        if new := {key: value for key, value in values.items() if step not in self._written[key]}:
            self._write(step, when, new)


def _of_round(summary: RoundSummary) -> Iterator[tuple[str, float]]:
    if summary.rolled_back_to is not None:
        yield "round/rolled_back_to", summary.rolled_back_to
        return
    yield "round/counted", len(summary.counted)
    yield "round/seconds", summary.closed_at - summary.opened_at
    for metric, value in summary.metrics.items():
        yield f"train/mean/{_plain(metric)}", value


def _of_evaluation(evaluation: ModelEvaluation) -> Iterator[tuple[str, float]]:
    for metric, source, value, *_ in overall_results(evaluation):
        yield f"eval/{_FOLDER_OF_SOURCE[source]}/{_plain(metric)}", value
    for metric, sites in site_results(evaluation).items():
        for site, value in sites.items():
            yield f"sites/{_plain(site)}/{_plain(metric)}", value


def _plain(name: str) -> str:
    """One part of a key or a path. A hash keeps the names that had to change distinct."""
    plain = re.sub(r"[^\w \-]", "_", name)[:_LONGEST_NAME]
    return name if plain == name else f"{plain}-{_short_hash(name)}"


def _short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]


@contextmanager
def tensorboard_tracker(directory: Path, job: Job) -> Iterator[Tracker]:
    with needs_extra("tensorboard"):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

    # A job that was restored, or made again under the same name, has a history of its own.
    run = directory.expanduser() / f"{_plain(job.name)}-{_short_hash(reference_of(job).instance)}"
    run.mkdir(parents=True, exist_ok=True)
    steps: defaultdict[str, set[int]] = defaultdict(set)
    for file in run.glob("events.out.tfevents.*"):
        for event in LegacyEventFileLoader(str(file.resolve())).Load():
            for value in event.summary.value:
                steps[value.tag].add(event.step)

    def write(step: int, when: float, values: Mapping[str, float]) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        writer.add_event(Event(step=step, wall_time=when, summary={"value": scalars}))
        writer.flush()

    with closing(EventFileWriter(str(run.resolve()))) as writer:
        yield Tracker(lambda key: steps.pop(key, ()), write)


@contextmanager
def mlflow_tracker(uri: str, job: Job) -> Iterator[Tracker]:
    # MLflow would take anything else for a folder, and report success.
    if not re.match(r"[\w+.-]+://|databricks$", uri):
        raise InvalidRequest(
            f"--mlflow takes a tracking URI such as http://localhost:5000, not {quoted(uri)}"
        )
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    with needs_extra("mlflow"):
        from mlflow import MlflowClient
        from mlflow.entities import Metric
        from mlflow.exceptions import MlflowException

    def steps_of(key: str) -> Iterator[int]:
        history = client.get_metric_history(run_id, key) if key in run.data.metrics else ()
        return (metric.step for metric in history)

    def write(step: int, when: float, values: Mapping[str, float]) -> None:
        metrics = [Metric(key, value, int(when * 1000), step) for key, value in values.items()]
        client.log_batch(run_id, metrics, synchronous=True)

    try:
        client, instance = MlflowClient(uri), _short_hash(reference_of(job).instance)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _MLFLOW_EXPERIMENT
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.{_MLFLOW_TAG} = '{instance}'")
        tags = {_MLFLOW_TAG: instance}
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=job.name)
        run_id = run.info.run_id
        client.update_run(run_id, "RUNNING")
        try:
            yield Tracker(steps_of, write)
        except JobFailed:
            client.set_terminated(run_id, "FAILED")
            raise
        client.set_terminated(run_id)
    except MlflowException as error:
        raise ServiceUnavailable(f"cannot write to MLflow: {error}") from None

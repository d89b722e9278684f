"""The coordinator's part in a study: creating its job, and reading its result."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import pandas as pd
from sklearn.pipeline import Pipeline

from fedscaffold._contract.checks import checked_timeout, listed, quoted
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.options import checked_values
from fedscaffold._contract.records import JobStatus, Totals
from fedscaffold._coordinator.coordinator import Coordinator
from fedscaffold._coordinator.job import Job
from fedscaffold._site.policy import Policy
from fedscaffold.errors import (
    InvalidOption,
    JobExists,
    JobFailed,
    PolicyRefusal,
    WrongState,
)
from fedscaffold.sklearn import _cells, _columns, _stored, _training
from fedscaffold.sklearn._families import family_of
from fedscaffold.sklearn._objective import Objective, is_scaled
from fedscaffold.sklearn._pipeline import pipeline_of
from fedscaffold.sklearn._results import Table, row_counts
from fedscaffold.sklearn._solvers import COEFFICIENTS, solver_of
from fedscaffold.sklearn._study import CONFIG_KEY, OUTCOME, TENSOR, Study

# Any other would change the service's step or the sites' weights, and with them the result.
_OPTIONS = (
    *("min_clients", "min_sum_sites", "rounds", "tolerance", "keep_models", "keep_best"),
    *("presence_timeout", "accept_failures", "max_attempts", "weighted_eval_losses", "config"),
    *("program", "secure_aggregation"),
)
_STATUS_SECONDS = 1.0

T = TypeVar("T")


def create_job(
    coordinator: Coordinator,
    name: str,
    estimator: Any,
    *,
    features: Sequence[str],
    categories: Mapping[str, Sequence[Any]] | None = None,
    classes: Sequence[Any] | None = None,
    reference: Mapping[str, Any] | None = None,
    missing: Literal["impute", "drop"] = "impute",
    describe_sites: bool = False,
    sites: Iterable[str] = (),
    exist_ok: bool = False,
    **options: Any,
) -> Job:
    """Starts a job that fits `estimator` to the pooled rows of its sites.

    It needs their names in `sites`, or their number in `min_clients`.

    Args:
        features: The names of the columns, in the order that a site's array would have them.
        categories: Every value of each column among them that is not a quantity.
        classes: A classifier's labels; by default 0 and 1.
        reference: For a column of categories, the one that the others are measured against.
        missing: "drop" fits only the rows that have every feature and the outcome.
        describe_sites: Asks each site for its own figures, which `describe` then shows.
    """
    study = Study.of(
        estimator,
        features,
        categories={} if categories is None else categories,
        classes=classes,
        reference={} if reference is None else reference,
        missing=missing,
        describe_sites=describe_sites,
    )
    config = checked_values(options).get("config", {}) | {CONFIG_KEY: [*study.features, OUTCOME]}
    if refused := [option for option in options if option not in _OPTIONS]:
        raise InvalidOption(f"fedscaffold.sklearn chooses {listed(refused)} itself")
    options = solver_of(study).options | options | {"config": config}
    if study.gradients_only:  # a site that restarts has the round run again
        options["accept_failures"] = False
    weights = _training.initial_weights(study)
    job = coordinator.create_job(
        name,
        weights | {TENSOR: study.as_tensor()},
        buffers=weights.keys() - {COEFFICIENTS},
        frozen=[TENSOR],
        sites=sites,
        exist_ok=exist_ok,
        algorithm="fedavg",
        weighting="examples",
        sums=_training.sum_shapes(study),
        fixed_members=True,
        **options,
    )
    if exist_ok and Study.from_weights(job.weights(), name) != study:
        raise JobExists(f"job {name!r} exists with another estimator, or other columns or classes")
    return job


def fitted(job: Job, *, timeout: float | None = None) -> Pipeline:
    """Waits for the job's end, and returns a pipeline that predicts from raw rows.

    It warns if the job has not converged.

    Raises:
        JobFailed: If the cause is a site's `min_cell`, it says what to merge or leave out.
        PolicyRefusal: The study waits for a site that has refused to join it.
        WrongState: It waits for a site that cannot read its table.
    """
    pipeline = pipeline_of(job.name, *_finished(job, timeout))
    pipeline[-1].study_["attrs"]["notes"] += [
        f"Column {quoted(column)} differs at {site!r} from the other sites: {kind}."
        for site, member in job.status().members.items()
        for column, kind in member.findings.items()
    ]
    return pipeline


def describe(job: Job, *, timeout: float | None = None) -> pd.DataFrame:
    """Waits for the job's end, and returns the baseline characteristics of its training rows.

    Its rows are by column and statistic. Its first column is "(all)", and with `describe_sites`
    each site has one too, in which the figures that the sites' policies withhold are NaN.
    """
    study, totals, weights = _finished(job, timeout)
    if not is_scaled(totals, weights):
        raise WrongState(f"job {job.name!r} was finished before its first round")
    objective = Objective(study, totals, weights)
    figures = _columns.figures(study, objective.moments, totals.sums, totals.examples)
    pooled = {("(rows)", "n"): totals.examples} | {
        (column, statistic): value
        for column, each in figures.items()
        for statistic, value in each.items()
    }
    index = pd.MultiIndex.from_tuples(pooled, names=["column", "statistic"])
    table = Table({"(all)": [*pooled.values()]}, index, dtype=float)
    table.attrs = row_counts(objective, totals)
    if not study.describes_sites:
        return table
    summaries = job.site_summaries()
    for site in totals.members:
        table[site] = summaries.get(site, {}).get("figures")
    table = table.astype(float)
    if hidden := _columns.withheld_columns(study, totals):
        table.attrs["notes"].append(
            f"No site shows {listed(hidden, 20)}, since one's policy withholds its figures, and "
            "the others' would give them away."
        )
    return table


def _finished(job: Job, timeout: float | None) -> tuple[Study, Totals, Tensors]:
    deadline = time.monotonic() + checked_timeout(timeout)
    study = Study.from_weights(job.weights(), job.name)
    totals = _stored.with_counts(_unless_stopped(job, job.totals, deadline), study)
    family_of(study).check_has_optimum(study, totals)
    try:
        _unless_stopped(job, job.wait, deadline)
    except JobFailed as failure:
        if _cells.TOO_FEW not in str(failure):
            raise
        # Only the site knows its min_cell, so name the groups that the default or the next refuses.
        for least in range(Policy.min_cell, totals.examples + 2):
            if cells := list(_cells.small_cells(study, totals, least)):
                remedies = "; ".join(cell.remedy for cell in cells)
                raise JobFailed(f"{failure}. For a new study, {remedies}") from None
        raise
    return study, totals, job.weights()


def _unless_stopped(job: Job, wait: Callable[..., T], deadline: float) -> T:
    """Waits, but raises if the job waits for a site that has stopped."""
    while (left := deadline - time.monotonic()) > _STATUS_SECONDS:
        with suppress(TimeoutError):
            return wait(timeout=_STATUS_SECONDS)
        if (status := job.status()).state != "failed":
            _check_not_stopped(status)
    return wait(timeout=max(left, 0))


def _check_not_stopped(status: JobStatus) -> None:
    members = [member for member in status.members.values() if member.state != "evicted"]
    # A command that has crashed may be started again at any moment.
    stopped = [m for m in members if m.stopped and m.failure in ("", "data")]
    needed = max(status.options.min_clients or 0, status.options.min_sum_sites)
    for member in stopped:
        if member.name in status.waiting_for or len(members) - len(stopped) < needed:
            waits = f"job {status.name!r} waits for {member.name!r}"
            if member.failure:
                raise WrongState(f"{waits}, which cannot read its table; its own log says why")
            raise PolicyRefusal(f"{waits}, whose policy refuses it ({member.refusals[-1]})")

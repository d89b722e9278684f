"""Creating a study's job, training it at a site, and reading its result."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

from fedscaffold._contract.checks import checked_timeout, listed
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.options import checked_values
from fedscaffold._contract.records import Evaluation, JobStatus, Totals
from fedscaffold._coordinator.coordinator import Coordinator
from fedscaffold._coordinator.job import Job
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.policy import Policy
from fedscaffold._site.summed_rows import join_totals, rounds_in_totals
from fedscaffold.errors import (
    InvalidOption,
    InvalidRequest,
    JobExists,
    JobFailed,
    PolicyRefusal,
    WrongState,
)
from fedscaffold.sklearn import _cells, _newton, _stored
from fedscaffold.sklearn._families import family_of
from fedscaffold.sklearn._newton import COEFFICIENTS
from fedscaffold.sklearn._objective import MOMENT_ROWS, Objective, is_scaled, moment_buffers
from fedscaffold.sklearn._pipeline import pipeline_of
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import TENSOR, Study

# Any other would change the service's step or the sites' weights, and with them the result.
_OPTIONS = (
    *("min_clients", "min_sum_sites", "rounds", "tolerance", "keep_models", "keep_best"),
    *("presence_timeout", "accept_failures", "max_attempts", "weighted_eval_losses", "config"),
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
    """
    study = Study.of(estimator, features, {} if categories is None else categories, classes)
    checked_values(options)
    if refused := [option for option in options if option not in _OPTIONS]:
        raise InvalidOption(f"fedscaffold.sklearn chooses {listed(refused)} itself")
    options = {"rounds": 200, "tolerance": 1e-6} | options
    weights = _initial_weights(study)
    job = coordinator.create_job(
        name,
        weights | {TENSOR: study.as_tensor()},
        buffers=weights.keys() - {COEFFICIENTS},
        frozen=[TENSOR],
        sites=sites,
        exist_ok=exist_ok,
        algorithm="fedavg",
        weighting="examples",
        sums=_cells.count_shapes(study),
        fixed_members=True,
        **options,
    )
    if exist_ok and Study.from_weights(job.weights(), name) != study:
        raise JobExists(f"job {name!r} exists with another estimator, or other columns or classes")
    return job


def _initial_weights(study: Study) -> Tensors:
    shapes = Moments.shapes(study.measured_columns) | _cells.isolation_shapes(study)
    weights = {name: np.zeros(shape) for name, shape in (shapes | {MOMENT_ROWS: ()}).items()}
    weights = _newton.initial_weights(study.shape) | weights
    # The second round moves them to zero, since two rounds with no move would end the job.
    weights[COEFFICIENTS][:, -1] = 1
    return weights


def train(client: Client, X: Any, y: Any, *, test: tuple[Any, Any] | None = None) -> Pipeline:
    """Takes part in every round with this site's rows, and returns the fitted pipeline.

    Args:
        X: A DataFrame, whose other columns are ignored, or an array in the order of `features`.
        test: Other rows and their outcomes, on which the site evaluates each model.

    Raises:
        PolicyRefusal: The study asks for another column than `client.policy` allows, or a group
            of the pooled rows is too small.
    """
    weights, policy = client.weights(), client.policy
    study, is_stored = Study.from_weights(weights, client.job), _stored.CHECKSUM in weights
    allowed = study.features if policy.columns is None else policy.columns
    if others := [name for name in study.features if name not in allowed]:
        parts_of(client).outlet.refuse("columns", f"the study asks for {listed(others)}")
    rows = Rows.read(study, X, y, ("X", "y"))
    if not len(rows.values):
        raise InvalidRequest("X has no rows")
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InvalidRequest("test must be a pair, (X_test, y_test)")
    test_rows = None if test is None else Rows.read(study, test[0], test[1], ("X_test", "y_test"))
    test_rows = test_rows if test_rows and len(test_rows.values) else None
    hashes, least = rows.hashes(), policy.min_cell
    own = _cells.OwnCells(study, rows, least)
    if is_stored:
        totals = _stored.with_counts(_stored.totals_of(client), study)
    else:
        totals = join_totals(client, own.sums, len(hashes), int(hashes.sum()))

    def refuse(reasons: Iterable[str]) -> None:
        for why in reasons:
            parts_of(client).outlet.refuse("min_cell", why)

    if client.name in totals.members:
        refuse(own.record_numbers())
        for cell in _cells.small_cells(study, totals, least):
            parts_of(client).outlet.refuse("min_cell", cell.why, f"; {cell.remedy}")
        refuse(own.shared(totals))
    family_of(study).check_has_optimum(study, totals)

    def evaluate(weights: Tensors) -> Evaluation | None:
        objective = Objective.of(study, totals, weights) if _newton.has_begun(weights) else None
        if test_rows is None or objective is None:
            return None
        return objective.evaluation(weights[COEFFICIENTS], objective.standardised(test_rows))

    objective = derivatives = None
    share = len(hashes) / totals.examples  # the service takes the buffers' mean by rows
    for round in rounds_in_totals(client, totals, evaluate if test_rows else None):
        weights = round.weights | moment_buffers(round.weights)
        may_be_scaled = objective is None and (is_stored or round.number > 1)
        if may_be_scaled and (objective := Objective.of(study, totals, weights)):
            refuse(own.outlying(totals, objective.moments) if not is_stored else ())
            derivatives = objective.derivatives_of(rows)
        if not (objective and derivatives and is_scaled(totals, weights)):
            weights = _initial_weights(study) | {MOMENT_ROWS: np.array(totals.examples * 1.0)}
            weights |= {name: each / share for name, each in Moments.sums(own.values).items()}
        elif is_stored or _newton.has_begun(weights):
            weights |= _newton.next_weights(weights, objective.penalty, derivatives)
        elif not weights[_cells.OUTLIERS].any():
            weights |= {n: each / share for n, each in own.isolation_sums(*objective.units).items()}
            weights[COEFFICIENTS] = np.zeros(study.shape)
        else:
            refuse(own.isolated(weights))
            weights |= {n: np.zeros(each) for n, each in _cells.isolation_shapes(study).items()}
            weights |= _newton.next_weights(weights, objective.penalty, derivatives)
        if is_stored:
            weights[_stored.CHECKSUM] = np.array((hashes / 2.0**64).mean())
        round.submit(weights, lr_sum=1, examples=len(hashes))
    return _result(client.job, study, totals, client.weights())


def fitted(job: Job, *, timeout: float | None = None) -> Pipeline:
    """Waits for the job's end, and returns a pipeline that predicts from raw rows.

    It warns if the job has not converged.

    Raises:
        JobFailed: If the cause is a site's `min_cell`, it says what to merge or leave out.
        PolicyRefusal: The study waits for a site that has refused to join it.
    """
    deadline = time.monotonic() + checked_timeout(timeout)
    study = Study.from_weights(job.weights(), job.name)
    totals = _stored.with_counts(_unless_refused(job, job.totals, deadline), study)
    family_of(study).check_has_optimum(study, totals)
    try:
        _unless_refused(job, job.wait, deadline)
    except JobFailed as failure:
        if _cells.TOO_FEW not in str(failure):
            raise
        # Only the site knows its min_cell, so name the groups that the default or the next refuses.
        for least in range(Policy.min_cell, totals.examples + 2):
            if cells := list(_cells.small_cells(study, totals, least)):
                remedies = "; ".join(cell.remedy for cell in cells)
                raise JobFailed(f"{failure}. For a new study, {remedies}") from None
        raise
    return _result(job.name, study, totals, job.weights())


def _unless_refused(job: Job, wait: Callable[..., T], deadline: float) -> T:
    """Waits, but raises if the job waits for a site that refused before it was a fixed member."""
    while (left := deadline - time.monotonic()) > _STATUS_SECONDS:
        with suppress(TimeoutError):
            return wait(timeout=_STATUS_SECONDS)
        if (status := job.status()).state != "failed":
            _check_not_refused(status)
    return wait(timeout=max(left, 0))


def _check_not_refused(status: JobStatus) -> None:
    members = [member for member in status.members.values() if member.state != "evicted"]
    # Once the rounds have begun, any other refusal only withholds an evaluation.
    stops = ("",) if status.state == "waiting" else ("columns", f"min_cell: {_cells.TOO_FEW}")
    refusals = {m.name: each for m in members for each in m.refusals if each.startswith(stops)}
    needed = max(status.options.min_clients or 0, status.options.min_sum_sites)
    for name, refusal in refusals.items():
        if name in status.waiting_for or len(members) - len(refusals) < needed:
            raise PolicyRefusal(
                f"job {status.name!r} waits for {name!r}, whose policy refuses it ({refusal})"
            )


def _result(job: str, study: Study, totals: Totals, weights: Tensors) -> Pipeline:
    if (objective := Objective.of(study, totals, weights)) is None:
        raise WrongState(f"job {job!r} was finished before its first round")
    if why := _newton.why_not_converged(weights, objective.penalty):
        warnings.warn(f"job {job!r} has not converged: {why}", ConvergenceWarning, stacklevel=3)
    _stored.warn_of_other_rows(job, totals, weights)
    return pipeline_of(objective, weights[COEFFICIENTS])

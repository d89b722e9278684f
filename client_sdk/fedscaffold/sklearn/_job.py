"""Creating a study's job, training it at a site, and reading its result."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

from fedscaffold._contract.checks import checked_timeout, listed
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.options import checked_values
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold._coordinator.coordinator import Coordinator
from fedscaffold._coordinator.job import Job
from fedscaffold._site.client import Client
from fedscaffold._site.summed_rows import join_totals
from fedscaffold.errors import InvalidOption, InvalidRequest, JobExists, WrongState
from fedscaffold.sklearn import _newton
from fedscaffold.sklearn._newton import COEFFICIENTS
from fedscaffold.sklearn._objective import Objective, sum_shapes, sums_of
from fedscaffold.sklearn._pipeline import pipeline_of
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import TENSOR, Study

# Any other would change the service's step or the sites' weights, and with them the result.
_OPTIONS = (
    *("min_clients", "min_sum_sites", "rounds", "tolerance", "keep_models", "keep_best"),
    *("presence_timeout", "accept_failures", "max_attempts", "weighted_eval_losses", "config"),
)
# The rows' checksums are both a sum and a buffer, whose mean says which rows a round covered.
# They can differ only in a stored job that lacks fixed_members.
_CHECKSUM = "checksum"
_CHECKSUM_ROUNDING = 1e-12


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
    weights = _newton.initial_weights(study.shape) | {_CHECKSUM: np.zeros(())}
    job = coordinator.create_job(
        name,
        weights | {TENSOR: study.as_tensor()},
        buffers=weights.keys() - {COEFFICIENTS},
        frozen=[TENSOR],
        sites=sites,
        exist_ok=exist_ok,
        algorithm="fedavg",
        weighting="examples",
        sums=sum_shapes(study) | {_CHECKSUM: ()},
        fixed_members=True,
        **options,
    )
    if exist_ok and Study.from_weights(job.weights(), name) != study:
        raise JobExists(f"job {name!r} exists with another estimator, or other columns or classes")
    return job


def train(client: Client, X: Any, y: Any, *, test: tuple[Any, Any] | None = None) -> Pipeline:
    """Takes part in every round with this site's rows, and returns the fitted pipeline.

    Args:
        X: A DataFrame, whose other columns are ignored, or an array in the order of `features`.
        test: Other rows and their outcomes, on which the site evaluates each model.
    """
    study = Study.from_weights(client.weights(), client.job)
    rows = Rows.read(study, X, y, ("X", "y"))
    if not len(rows.values):
        raise InvalidRequest("X has no rows")
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InvalidRequest("test must be a pair, (X_test, y_test)")
    held_out = None if test is None else Rows.read(study, test[0], test[1], ("X_test", "y_test"))
    hashes = rows.hashes()
    examples, checksum = len(hashes), float((hashes / 2.0**64).sum())
    sums = sums_of(study, rows) | {_CHECKSUM: np.array(checksum)}
    totals = join_totals(client, sums, examples, int(hashes.sum()))
    objective = Objective(study, totals)
    derivatives = partial(objective.derivatives, rows=objective.standardised(rows))
    held_out = objective.standardised(held_out) if held_out and len(held_out.values) else None

    def evaluate(weights: Tensors) -> Evaluation | None:
        return None if held_out is None else objective.evaluation(weights[COEFFICIENTS], held_out)

    for round in client.rounds(evaluate=evaluate if held_out else None):
        weights = _newton.next_weights(round.weights, objective.penalty, derivatives)
        weights[_CHECKSUM] = np.array(checksum / examples)
        round.submit(weights, lr_sum=1, examples=examples)
    return _result(client.job, objective, totals, client.weights())


def fitted(job: Job, *, timeout: float | None = None) -> Pipeline:
    """Waits for the job's end, and returns a pipeline that predicts from raw rows.

    It warns if the job has not converged, or ended on other rows than those in its totals.
    """
    deadline = time.monotonic() + checked_timeout(timeout)
    study = Study.from_weights(job.weights(), job.name)
    totals = job.totals(timeout=timeout)
    objective = Objective(study, totals)  # totals that the sites cannot train on end the wait here
    if not job.wait(timeout and max(deadline - time.monotonic(), 0)).model:
        raise WrongState(f"job {job.name!r} was finished before its first round")
    return _result(job.name, objective, totals, job.weights())


def _result(job: str, objective: Objective, totals: Totals, weights: Tensors) -> Pipeline:
    if why := _newton.why_not_converged(weights, objective.penalty):
        warnings.warn(f"job {job!r} has not converged: {why}", ConvergenceWarning, stacklevel=3)
    has_trained = weights[_CHECKSUM] != 0
    expected = totals.sums[_CHECKSUM] / totals.examples
    if has_trained and abs(weights[_CHECKSUM] - expected) > _CHECKSUM_ROUNDING:
        warnings.warn(
            f"job {job!r} ended on other rows than the {totals.examples} of "
            f"{listed(totals.members)} that fixed its scaling and penalty: a site was left out, "
            "joined late or changed its table; create the job anew for the pooled model",
            stacklevel=3,
        )
    return pipeline_of(objective, weights[COEFFICIENTS])

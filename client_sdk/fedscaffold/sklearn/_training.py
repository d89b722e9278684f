"""A site's part in a study.

It gives its counts when it enrolls, its moments in round 1, and the sums that show isolated rows in
round 2. Each must pass every site's policy before the next leaves. The search begins in round 3.
All but the counts travel as buffers, of which the service takes the mean by rows.
"""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold._contract.sums import Shapes
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.round import Round
from fedscaffold._site.summed_rows import join_totals, rounds_in_totals
from fedscaffold.errors import InvalidRequest
from fedscaffold.sklearn import _cells, _columns, _stored
from fedscaffold.sklearn._families import family_of
from fedscaffold.sklearn._objective import MOMENT_ROWS, Objective, is_scaled, moment_buffers
from fedscaffold.sklearn._pipeline import pipeline_of
from fedscaffold.sklearn._rows import INCOMPLETE, Rows
from fedscaffold.sklearn._solvers import COEFFICIENTS, Solver, solver_of
from fedscaffold.sklearn._study import CONFIG_KEY, Study

_log = logging.getLogger("fedscaffold")


def sum_shapes(study: Study) -> Shapes:
    return _cells.count_shapes(study) | _columns.sum_shapes(study) | {INCOMPLETE: ()}


def initial_weights(study: Study) -> Tensors:
    shapes = Moments.shapes(study.measured_columns) | _cells.isolation_shapes(study)
    weights = {name: np.zeros(shape) for name, shape in (shapes | {MOMENT_ROWS: ()}).items()}
    weights = solver_of(study).initial_weights(study.shape) | weights
    # Round 2 moves them to zero, since two rounds with no move would end the job.
    weights[COEFFICIENTS][:, -1] = 1
    return weights


def train(
    client: Client, X: Any = None, y: Any = None, *, test: tuple[Any, Any] | None = None
) -> Pipeline:
    """Takes part in every round with this site's rows, and returns the fitted pipeline.

    Args:
        X: A DataFrame, whose other columns are ignored, or an array in the order of `features`.
        test: Other rows and their outcomes, on which the site evaluates each model. A site that
            gives only these has no part in the fit, and evaluates its result.

    Raises:
        PolicyRefusal: The study asks for another column than `client.policy` allows, or a group
            of the pooled rows is too small.
    """
    weights, columns = client.weights(), client.policy.columns
    study = Study.from_weights(weights, client.job)
    if columns is not None and (others := [n for n in study.features if n not in columns]):
        parts_of(client).outlet.refuse("columns", f"the study asks for {listed(others)}")
    try:
        rows, test_rows = _read(study, X, y, test)
    except InvalidRequest:
        client.report_failure("data")
        raise
    if rows is None:
        client.evaluate_only()
        totals = _stored.with_counts(client.totals(), study)
    else:
        site = _Site(client, study, rows, is_stored=_stored.CHECKSUM in weights)
        totals = site.totals
    family_of(study).check_has_optimum(study, totals)
    tested: tuple[Objective, Rows] | None = None

    def evaluate(weights: Tensors) -> Evaluation | None:
        nonlocal tested
        if test_rows is None or not solver_of(study).has_begun(weights):
            return None
        if tested is None and is_scaled(totals, weights):
            objective = Objective(study, totals, weights)
            tested = objective, objective.standardised(test_rows)
        return tested and tested[0].evaluation(weights[COEFFICIENTS], tested[1])

    for round in rounds_in_totals(client, totals, evaluate if test_rows else None):
        site.answer(round)
    return pipeline_of(client.job, study, totals, client.weights())


def _read(study: Study, X: Any, y: Any, test: Any) -> tuple[Rows | None, Rows | None]:
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InvalidRequest("test must be a pair, (X_test, y_test)")
    only_tests = X is None and y is None and test is not None
    rows = None if only_tests else Rows.read(study, X, y, ("X", "y"), may_be_empty=False)
    if test is None:
        return rows, None
    test_rows = Rows.read(
        study, test[0], test[1], ("X_test", "y_test"), may_be_empty=not only_tests
    )
    return rows, test_rows if len(test_rows.values) else None


class _Site:
    """A site with training rows. It gives its counts, and waits for their totals."""

    def __init__(self, client: Client, study: Study, rows: Rows, *, is_stored: bool) -> None:
        self._client, self._study, self._rows, self._is_stored = client, study, rows, is_stored
        self._cells = _cells.OwnCells(study, rows, least := client.policy.min_cell)
        self._hashes, self._moment_sums = rows.hashes(), Moments.sums(self._cells.values)
        own = Totals(sums=self._moment_sums, members=(client.name,), examples=len(rows.values))
        moments = Moments.from_totals(own)
        self._columns = _columns.OwnColumns(study, self._cells, moments, client.policy)
        self._solver: Solver | None = None
        if is_stored:
            self.totals = _stored.with_counts(_stored.totals_of(client), study)
        else:
            sums = self._cells.sums | self._columns.sums | {INCOMPLETE: np.array(rows.incomplete)}
            sums |= self._cells.scatter(moments) if study.gradients_only else {}
            self.totals = join_totals(client, sums, own.examples, int(self._hashes.sum()))
        if client.name in self.totals.members:
            self._refuse(self._cells.record_numbers())
            for cell in _cells.small_cells(study, self.totals, least):
                parts_of(client).outlet.refuse("min_cell", cell.why, f"; {cell.remedy}")
            self._refuse(self._cells.shared(self.totals))

    def answer(self, round: Round) -> None:
        weights = round.weights | moment_buffers(round.weights)
        if self._is_stored:
            weights[_stored.CHECKSUM] = np.array((self._hashes / 2.0**64).mean())
        if (update := self._next_weights(round, weights)) is not None:
            round.submit(update, lr_sum=1, examples=len(self._hashes))

    def _next_weights(self, round: Round, weights: Tensors) -> Tensors | None:
        study, totals = self._study, self.totals
        # A fork starts with the weights of another job.
        if not is_scaled(totals, weights) or (round.number == 1 and not self._is_stored):
            rows = {MOMENT_ROWS: np.array(totals.examples * 1.0)}
            return initial_weights(study) | self._as_means(self._moment_sums) | rows
        solver = self._solver = self._solver or self._new_solver(weights)
        if not (self._is_stored or solver.has_begun(weights)):
            if not weights[_cells.OUTLIERS].any():
                sums = self._as_means(self._cells.isolation_sums(*solver.objective.units))
                return weights | sums | {COEFFICIENTS: np.zeros(study.shape)}
            self._refuse(self._cells.isolated(weights))
            weights |= {name: np.zeros(n) for name, n in _cells.isolation_shapes(study).items()}
        stepped = solver.step(round, weights)
        return stepped and weights | stepped

    def _new_solver(self, weights: Tensors) -> Solver:
        """Called once the moments are there, so it also compares the site's columns with them."""
        objective = Objective(self._study, self.totals, weights)
        if not self._is_stored:
            self._report_columns(objective.moments)
            self._refuse(self._cells.outlying(self.totals, objective.moments))
        return solver_of(self._study)(objective, objective.standardised(self._rows))

    def _report_columns(self, pooled: Moments) -> None:
        client, findings = self._client, dict(self._columns.findings(self.totals, pooled))
        for name, kind in findings.items():
            _log.warning(
                "job %r: column %s differs at %r from the other sites: %s",
                *(client.job, quoted(name), client.name, kind),
            )
        # What holds for a whole column of a few rows is about each of those patients.
        is_large = len(self._hashes) >= client.policy.min_cell
        names = client.config.get(CONFIG_KEY, ()) if is_large else ()
        told = {name: kind for name, kind in findings.items() if name in names}
        if (summary := self._columns.summary(self.totals)) or told:
            client.report_findings(told, summary=summary)

    def _as_means(self, sums: Tensors) -> Tensors:
        share = len(self._hashes) / self.totals.examples
        return {name: each / share for name, each in sums.items()}

    def _refuse(self, reasons: Iterable[str]) -> None:
        for why in reasons:
            parts_of(self._client).outlet.refuse("min_cell", why)

"""A study's first round, which adds up the columns' moments once the counts have passed.

They travel as buffers, of which the service takes the mean by rows. So a site divides its sums by
its share of the rows. `Moments` are whole numbers, so rounding gives their totals exactly.
"""

from dataclasses import replace

import numpy as np

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Totals
from fedscaffold._site.policy import Policy
from fedscaffold.sklearn import _cells, _newton
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import Study

# The pooled rows that the moments cover. A fork starts with those of another job.
_ROWS = "moments.rows"


def initial_weights(study: Study) -> Tensors:
    weights = _newton.initial_weights(study.shape)
    # The first round moves them to zero. With the second, it would otherwise look like the end.
    weights[_newton.COEFFICIENTS][:, -1] = 1
    shapes = {**Moments.shapes(study.measured_columns), _ROWS: (), **_cells.isolation_shapes(study)}
    return weights | {name: np.zeros(shape) for name, shape in shapes.items()}


def first_update(study: Study, rows: Rows, totals: Totals, min_cell: int) -> Tensors:
    share, sums = len(rows.values) / totals.examples, Moments.sums(rows.measured(study))
    # A lenient site counts its rows for the sake of the others' too.
    sums |= _cells.isolation_sums(study, rows, max(min_cell, Policy.min_cell))
    moments = {name: values / share for name, values in sums.items()}
    return _newton.initial_weights(study.shape) | moments | {_ROWS: np.array(totals.examples * 1.0)}


def later_buffers(study: Study, weights: Tensors) -> Tensors:
    """The buffers of each later round: the moments again, and zeros for what has been checked."""
    checked = _cells.isolation_shapes(study).keys() & weights.keys()
    return _moment_buffers(weights) | {name: np.zeros_like(weights[name]) for name in checked}


def _moment_buffers(weights: Tensors) -> Tensors:
    return {
        name: np.asarray(np.rint(weights[name]))
        for name in (*Moments.shapes(1), _ROWS)
        if name in weights
    }


def pooled_moments(totals: Totals, weights: Tensors) -> Moments | None:
    """The columns' moments, or None until round 1 has closed. A stored study's are in totals."""
    sums = totals.sums | _moment_buffers(weights)
    if sums.get(_ROWS, totals.examples) != totals.examples:
        return None
    return Moments.from_totals(replace(totals, sums=sums))

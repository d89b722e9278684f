"""What a study tells of its columns: their baseline figures, and where a site's differ."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Finding, Totals
from fedscaffold._contract.sums import Shapes
from fedscaffold._site.isolated_rows import are_dominated, are_flags
from fedscaffold._site.policy import Policy
from fedscaffold._site.summed_rows import VALUE_COUNTS, ValueCounts, are_few
from fedscaffold.sklearn._cells import SITE_COUNTS, OwnCells
from fedscaffold.sklearn._study import CLASS_COUNTS, OUTCOME, Study

Figures = dict[str, dict[str, float]]
"""By column, and then by statistic."""

_SPREADS, _CODES = "spreads", "codes"
"""For each column, the powers 0 to 2 of a whole number that each site may give: twice the binary
logarithm of a measurement's standard deviation, and the sum of a flag's two values."""
_WITHHELD = "withheld"
"""For each feature and the outcome, the sites that keep their own figures to themselves."""
_FEWEST_ROWS = 10
# Another unit shows as this many times the others' spread, or as a shift of this many of theirs.
_SPREAD_RATIO, _SHIFT = 4, 2.5
# A site is the odd one if it is further from the others than this many times their own spread.
_ODD = 1.3
_UNLIKELY = 1e-4


def sum_shapes(study: Study) -> Shapes:
    withheld: Shapes = {_WITHHELD: (len(study.features) + 1,)} if study.describes_sites else {}
    return {**dict.fromkeys((_SPREADS, _CODES), (3, study.measured_columns)), **withheld}


def figures(study: Study, moments: Moments, sums: Tensors, rows: int) -> Figures:
    """The baseline characteristics of those rows: the features in order, and then the outcome."""

    def of_quantity(number: int) -> dict[str, float]:
        count = int(moments.count[number])
        variance = moments.variance[number] * count / (count - 1) if count > 1 else np.nan
        return {"mean": moments.mean[number], "sd": variance**0.5, "missing": rows - count}

    def of_groups(values: list[Any], sizes: Array) -> dict[str, float]:
        found: dict[str, float] = {}
        for value, size in zip(values, np.rint(sizes), strict=True):
            found |= {f"{value}: n": size, f"{value}: %": 100 * size / rows}
        return found | {"missing": rows - np.rint(sizes).sum()}

    found = {name: of_quantity(number) for number, name in enumerate(study.numeric)}
    for name, terms in study.category_terms.items():
        found[name] = of_groups(study.categories[name], moments.mean[terms] * rows)
    outcome = of_groups(study.classes, sums[CLASS_COUNTS]) if study.classes else of_quantity(-1)
    return {name: found[name] for name in study.features} | {OUTCOME: outcome}


def withheld_columns(study: Study, totals: Totals) -> list[str]:
    names = (*study.features, OUTCOME)
    return [name for name, sites in zip(names, totals.sums[_WITHHELD], strict=True) if sites]


class OwnColumns:
    """A site's columns, beside those of the other sites."""

    def __init__(self, study: Study, cells: OwnCells, moments: Moments, policy: Policy) -> None:
        self._study, self._cells, self._moments = study, cells, moments
        own, values = cells.counts, cells.values
        self._is_measurement = own.beyond_two >= max(policy.min_cell, _FEWEST_ROWS)
        self._is_measurement &= moments.variance > 0
        # These leave before the counts have passed, so none may be the value of a few rows.
        self._is_measurement &= ~are_dominated(values, moments, policy.min_cell)
        spreads = np.rint(np.log2(np.where(self._is_measurement, moments.variance, 1)))
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        is_flag = are_flags(values) & ((own.beyond_one >= policy.min_cell) | (high == low + 1))
        is_flag[len(study.numeric) : len(study.terms)] = False
        codes = np.where(is_flag, low + high, 0)
        powers = np.arange(3)[:, None]
        self.sums: Tensors = {
            _SPREADS: spreads**powers * self._is_measurement,
            _CODES: codes**powers * is_flag,
        }
        if study.describes_sites:
            self.sums[_WITHHELD] = self._withheld(policy) * 1.0

    def summary(self, totals: Totals) -> dict[str, Any] | None:
        """The site's figures for each column that no site withholds, or subtraction would show."""
        if not self._study.describes_sites or (withheld := totals.sums[_WITHHELD]).all():
            return None
        own = figures(self._study, self._moments, self._cells.sums, len(self._cells.values))
        shown = [
            None if hides or np.isnan(value) else float(value)
            for hides, each in zip(withheld, own.values(), strict=True)
            for value in each.values()
        ]
        return {"figures": [len(self._cells.values), *shown]}

    def findings(self, totals: Totals, pooled: Moments) -> Iterator[tuple[str, Finding]]:
        """Each column that differs here from the other sites, and how."""
        study, own, counts = self._study, self._moments, self._cells.counts
        others, sites = _without(pooled, own), len(totals.members)
        with_nonzero, _, with_zero = np.split(totals.sums[SITE_COUNTS][: 3 * len(own.mean)], 3)
        beyond_two = ValueCounts(*totals.sums[VALUE_COUNTS]).beyond_two
        with np.errstate(all="ignore"):
            shift = (own.mean - others.mean) ** 2 / others.variance
            # By Cantelli's inequality, at most 1 / (1 + shift) of the others have this one value.
            is_rare_run = (1 + shift) ** -own.count < _UNLIKELY
            is_rare_run &= ~np.isclose(own.mean, others.mean, 1e-9, 0)
            # Zeros far below all the other values stand for missing ones.
            share = counts.nonzero / own.count
            is_apart = own.variance / own.mean**2 * share - (1 - share) < 1 / _SHIFT**2 / 2
        is_rare_run |= (beyond_two > others.count / 2) & (own.count >= _FEWEST_ROWS)
        is_constant = (counts.beyond_one == 0) & is_rare_run
        has_few_zeros = (with_zero <= sites / 2) & (counts.zero >= _FEWEST_ROWS / 2)
        has_third_code = (totals.sums[_CODES][0] == sites - 1) & (counts.beyond_two > 0)
        has_third_code &= (sites > 2) & ~are_few(counts.beyond_two, _FEWEST_ROWS // 2)
        kinds: dict[Finding, Array] = {
            "empty": (own.count == 0) & (others.count > 0),
            "constant": is_constant,
            "coded otherwise": self._is_odd(totals, _CODES, 0)
            | has_third_code
            | (self._is_measurement & has_few_zeros & is_apart),
            "another scale": self._is_odd(totals, _SPREADS, 2 * np.log2(_SPREAD_RATIO))
            | (self._is_measurement & (shift > _SHIFT**2) & (others.count >= _FEWEST_ROWS)),
        }
        for name, number in study.quantities.items():
            if found := [kind for kind, holds in kinds.items() if holds[number]]:
                yield name, found[0]
        for name, terms in study.category_terms.items():
            has, is_usual = counts.nonzero[terms] > 0, with_nonzero[terms] > (sites - 1) / 2
            if not has.any() and with_nonzero[terms].any():
                yield name, "empty"
            elif (~has & is_usual & is_constant[terms] & (others.mean[terms] > 0.1)).any():
                yield name, "constant" if has.sum() == 1 else "coded otherwise"

    def _is_odd(self, totals: Totals, name: str, least: float) -> Array:
        """Whether the site's number is far from those of the others, which agree better."""
        own = self.sums[name]
        count, plain, squares = totals.sums[name] - own
        mean = plain / np.maximum(count, 1)
        spread = np.sqrt(np.abs(squares / np.maximum(count, 1) - mean**2))
        is_far = np.abs(own[1] - mean) > np.maximum(_ODD * spread, least + 1e-6)
        return np.asarray(is_far & (own[0] > 0.5) & (count > 0.5))

    def _withheld(self, policy: Policy) -> Array:
        study, own, least = self._study, self._cells.counts, policy.min_cell
        rows = len(self._cells.values)
        is_small = self._cells.singles_out_rows(self._moments)
        found = {name: is_small[number] for name, number in study.quantities.items()}
        for name, terms in study.category_terms.items():
            sizes = own.nonzero[terms]
            found[name] = are_few(np.append(sizes, rows - sizes.sum()), least).any()
        if study.classes:  # a single class would give every patient's outcome
            sizes = self._cells.sums[CLASS_COUNTS]
            found[OUTCOME] = are_few(sizes, least).any() or (least > 1 and sizes.max() == rows)
        hides_all = policy.min_sites > 1 or rows < max(policy.min_rows or _FEWEST_ROWS, least)
        return np.array([found[name] or hides_all for name in (*study.features, OUTCOME)])


def _without(pooled: Moments, own: Moments) -> Moments:
    """The moments of the other sites' rows."""
    count, offset = pooled.count - own.count, np.nan_to_num(own.mean - pooled.mean)
    rest = np.where(count, count, np.nan)
    scatter = pooled.count * pooled.variance - own.count * np.nan_to_num(own.variance)
    scatter -= offset**2 * own.count * pooled.count / rest
    mean = pooled.mean - offset * own.count / rest
    return Moments(count=count, mean=mean, variance=np.maximum(scatter, 0) / rest, covariance=None)

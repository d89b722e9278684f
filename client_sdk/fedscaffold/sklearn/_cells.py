"""The counts that start a study, and the groups of rows that they show to be too small."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Totals
from fedscaffold._contract.sums import Shapes
from fedscaffold._site.isolated_rows import (
    OUTLIER_SUMS,
    are_dominated,
    are_flags,
    exceptions_matrix,
    have_outliers,
    outlier_sums,
    own_relations,
    rare_relations,
    residuals,
    scaled_outlier_sums,
)
from fedscaffold._site.policy import Policy
from fedscaffold._site.summed_rows import VALUE_COUNTS, ValueCounts, are_few
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import CLASS_COUNTS, OUTCOME, SCATTER, Study

SITE_COUNTS = "site_counts"
_EXCEPTIONS, OUTLIERS = "exceptions", "outliers"
TOO_FEW = "too few of the pooled rows"
_FEWEST_RECORD_NUMBERS = 50


class SmallCell(NamedTuple):
    why: str
    """It holds no count, and no category, since that can be a record number."""
    remedy: str


def count_shapes(study: Study) -> Shapes:
    more = {CLASS_COUNTS: (len(study.classes),)} if study.classes else {}
    if study.gradients_only:
        more[SCATTER] = (math.comb(len(study.terms) + 1, 2),)
    cells = len(study.classes) + len(study.categories) + 4 * study.measured_columns
    return {
        VALUE_COUNTS: ValueCounts.shape(study.measured_columns),
        SITE_COUNTS: (cells,),
        **more,
    }


def isolation_shapes(study: Study) -> Shapes:
    flags = 1 + study.measured_columns + len(study.classes)
    # Without a Hessian, each site judges its own relations, as in a refit, and sends no matrix.
    exceptions = (flags - 1,) if study.gradients_only else (flags, flags)
    return {
        _EXCEPTIONS: exceptions,
        OUTLIERS: (OUTLIER_SUMS, study.measured_columns + len(study.numeric)),
    }


class OwnCells:
    """A site's counts, and the small groups that it finds with the help of its own rows.

    Each group is a sentence for the coordinator, with its remedy.
    """

    def __init__(self, study: Study, rows: Rows, least: int) -> None:
        self._study, self._rows, self._least = study, rows, least
        self.values = rows.measured(study)
        self.counts = ValueCounts.of(self.values)
        self._record_numbers = dict(_record_numbers(study, self.counts, least))
        counts = np.array(self.counts)
        counts[2:, len(study.numeric) : len(study.terms)] = 0  # a category needs its size alone
        for columns in self._record_numbers.values():
            counts[:, columns] = 0  # they would show who the site's patients are
        self.sums = {VALUE_COUNTS: counts}
        if study.classes:
            self.sums[CLASS_COUNTS] = np.bincount(rows.outcomes, minlength=len(study.classes))
        self._sizes = _cell_sizes(study, self.sums, len(rows.values))
        self.sums[SITE_COUNTS] = (self._sizes > 0) * 1.0
        self._own_breaches: tuple[Array, Array] | None = None
        """Those that `scatter` found, and their units. They take most of a wide study's time."""

    def singles_out_rows(self, moments: Moments) -> Array:
        """Whether each column has a small group or an outlier among the site's own rows."""
        own, rows = self.counts, len(self.values)
        sizes = np.array([own.present, own.unusual, own.beyond_two, rows - own.present])
        is_small = are_few(sizes, self._least).any(0)
        return np.asarray(is_small | are_dominated(self.values, moments, self._least))

    def scatter(self, moments: Moments) -> Tensors:
        """For each pair of terms, the sum of the products of their deviations from the site's mean.

        It leaves before the counts have passed, so it lacks each term that singles out any rows.
        """
        terms, least = len(self._study.terms), max(self._least, Policy.min_cell)
        is_related = own_relations(self.values, least)[0]
        centred = np.nan_to_num(self.values - moments.mean, copy=False)
        scale = np.sqrt(np.where(moments.variance > 0, moments.variance, 1))
        breaches = self._breaches(centred / scale, least)
        # Later, the pooled mean fills a gap, and its row may break a relation only then.
        if (moments.count[: len(self._study.numeric)] == len(centred)).all():
            self._own_breaches = breaches, scale * (moments.variance > 0)
        is_related[: len(self._study.numeric)] |= have_outliers(breaches, least)
        centred[:, self.singles_out_rows(moments) | is_related] = 0
        return {SCATTER: (centred.T @ centred)[np.tri(terms, dtype=bool)]}

    def record_numbers(self) -> Iterator[str]:
        for name in self._record_numbers:
            yield (
                f"column {quoted(name)} has another category in nearly every row, as record "
                "numbers do; leave the column out"
            )

    def shared(self, totals: Totals) -> Iterator[str]:
        """The groups that one other site would be left with, after subtracting its rows."""
        if (sites := totals.sums.get(SITE_COUNTS)) is None:  # a stored study
            return
        study, columns = self._study, self._study.measured_columns
        is_exposed = are_few(self._sizes, self._least) & (sites == 2)
        # Among many values, no sum singles out the zeros or the gaps.
        is_flag = ValueCounts(*totals.sums[VALUE_COUNTS]).beyond_two < self._least
        # Where several sites have zeros, those counts say better which value is rare.
        lacks_zeros = sites[2 * columns : 3 * columns] < 2
        is_exposed[columns : 4 * columns] &= np.concatenate([lacks_zeros, is_flag, is_flag])
        cells = _column_names(study)[:columns] * 4
        cells += [f"column {quoted(name)}" for name in study.categories]
        for number in np.flatnonzero(is_exposed):
            name = cells[number] if number < len(cells) else "the outcome"
            yield (
                f"only two sites have some value or gap in {name}, and one has too few such rows; "
                "merge that value with another, or drop those rows"
            )

    def outlying(self, totals: Totals, moments: Moments) -> Iterator[str]:
        """The groups that the moments show."""
        # Each site has a single value then, and this one's may differ from all the others'.
        stands_out = (moments.variance > 0) & (ValueCounts(*totals.sums[VALUE_COUNTS]).unusual == 0)
        stands_out &= are_few(self.counts.nonzero, self._least)
        for name, number in _quantities(self._study):
            if stands_out[number]:
                yield f"{name} is constant at each site, and one has too few values; do without it"
        yield from self._outliers(are_dominated(self.values, moments, self._least))

    def isolation_sums(self, mean: Array, scale: Array) -> Tensors:
        """The sums that show isolated rows. The gradient multiplies by classes, which are flags.

        They are in standard units, since masks round all of a tensor's values to one scale.
        """
        least = max(self._least, Policy.min_cell)  # a lenient site counts for the others' sake too
        classes = self._rows.outcomes[:, None] == np.arange(len(self._study.classes))
        columns = np.column_stack([self.values, classes])
        if self._study.gradients_only:
            exceptions = own_relations(columns, least)[1]
        else:
            exceptions = exceptions_matrix(columns, least)
        standard = (self.values - mean) / scale
        if self._own_breaches is None:
            breaches = self._breaches(standard, least)
        else:
            found, own_scale = self._own_breaches
            breaches = scaled_outlier_sums(found, (own_scale / scale)[: found.shape[1]])
        outliers = np.hstack([outlier_sums(standard, least), breaches])
        return {_EXCEPTIONS: exceptions, OUTLIERS: outliers}

    def isolated(self, weights: Tensors) -> Iterator[str]:
        """The groups that the total of `isolation_sums` shows."""
        study, least = self._study, self._least
        yield from self._outliers(is_outlying := have_outliers(weights[OUTLIERS], least))
        if study.gradients_only:
            relations = np.flatnonzero(are_few(np.rint(weights[_EXCEPTIONS]), least))[:, None]
        else:
            relations = rare_relations(weights[_EXCEPTIONS], least)[0]
        for relation in [*relations, np.flatnonzero(is_outlying[study.measured_columns :])]:
            if names := list(dict.fromkeys(np.array(_column_names(study))[relation])):
                yield (
                    "too few rows break a relation, as in a rare reference category or a sum, of "
                    f"{', '.join(names[:4])}; leave one of those columns out, or merge the category"
                )

    def _breaches(self, standard: Array, least: int) -> Array:
        """The `outlier_sums` of the numeric columns' residuals. Flags have a check of their own."""
        is_judged = ~are_flags(self.values[:, : (size := len(self._study.numeric))])
        sums = np.zeros((OUTLIER_SUMS, size))
        if is_judged.any():
            found = residuals(standard[:, :size], least)[:, is_judged]
            sums[:, is_judged] = outlier_sums(found, least)
        return sums

    def _outliers(self, is_outlying: Array) -> Iterator[str]:
        for name, number in _quantities(self._study):
            if is_outlying[number]:
                yield (
                    f"a few outlying values make nearly all the spread of {name}; give a code for "
                    "'missing' as NaN, cap the values, or take their logarithm"
                )


def small_cells(study: Study, totals: Totals, least: int) -> Iterator[SmallCell]:
    """Each group of fewer than `least` pooled rows that a sum of the study would single out."""
    counts = ValueCounts(*totals.sums[VALUE_COUNTS])
    if study.classes and (few := are_few(totals.sums[CLASS_COUNTS], least)).any():
        names = listed(np.array(study.classes, object)[few])
        yield SmallCell(f"{TOO_FEW} are in a class", f"merge {names} with another class")
    for name, columns in study.category_terms.items():
        sizes, column = counts.nonzero[columns], f"column {quoted(name)}"
        if (few := are_few(sizes, least)).any():
            names = listed(np.array(study.categories[name], object)[few])
            remedy = f"merge {names} with another category of {quoted(name)}"
            yield SmallCell(f"{TOO_FEW} are in a category of {column}", remedy)
        if are_few(totals.examples - sizes.sum(), least):
            yield SmallCell(f"{TOO_FEW} lack {column}", f"fill in {column}, or drop those rows")
    # A column's square singles out a third value among two, and the imputed mean is one too.
    gaps = totals.examples - counts.present
    is_lacking = are_few(gaps, least) & (counts.beyond_two < least)
    is_stray = are_few(counts.beyond_two, least) & (4 * counts.beyond_two < counts.present)
    # Only a Hessian that weighs each row by its prediction tells more of it than that value.
    is_stray &= (gaps < least) & (study.estimator in ("LogisticRegression", "PoissonRegressor"))
    for name, number in _quantities(study):
        if are_few(counts.present[number], least):
            yield SmallCell(f"{TOO_FEW} have {name}", f"do without {name}")
        elif are_few(counts.unusual[number], least):
            where = f"{name} at their site" if counts.beyond_one[number] else name
            yield SmallCell(f"{TOO_FEW} differ from the rest in {where}", f"do without {name}")
        elif is_lacking[number]:
            yield SmallCell(f"{TOO_FEW} lack {name}", f"fill in {name}, or drop those rows")
        elif is_stray[number] and number < len(study.numeric) and not study.gradients_only:
            remedy = f"give those rows one of the two usual values of {name}"
            yield SmallCell(f"{TOO_FEW} have a third value in {name}", remedy)


def _cell_sizes(study: Study, sums: Tensors, examples: int) -> Array:
    """A site's rows in each group that a sum can single out, in the order of `SITE_COUNTS`."""
    counts = ValueCounts(*sums[VALUE_COUNTS])
    gaps = [examples - counts.nonzero[columns].sum() for columns in study.category_terms.values()]
    by_column = counts.nonzero, counts.beyond_one, counts.zero, examples - counts.present
    return np.concatenate([*by_column, gaps, sums.get(CLASS_COUNTS, [])])


def _column_names(study: Study) -> list[str]:
    """The names of the measured columns and then the classes. They hold no category."""
    names = [*study.numeric, *(name for name, each in study.categories.items() for _ in each)]
    return [f"column {quoted(name)}" for name in names] + ["the outcome"] * (
        len(study.classes) or 1
    )


def _quantities(study: Study) -> Iterator[tuple[str, int]]:
    for name, number in study.quantities.items():
        yield "the outcome" if name == OUTCOME else f"column {quoted(name)}", number


def _record_numbers(study: Study, own: ValueCounts, least: int) -> Iterator[tuple[str, slice]]:
    for name, columns in study.category_terms.items():
        sizes: Array = own.nonzero[columns]
        small = sizes[are_few(sizes, least)]
        if len(small) >= _FEWEST_RECORD_NUMBERS and small.sum() > sizes.sum() / 2:
            yield name, columns

"""The counts that start a study, and the groups of rows that they show to be too small."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._contract.sums import Shapes
from fedscaffold._site.summed_rows import VALUE_COUNTS, ValueCounts, are_few
from fedscaffold.sklearn._rows import Rows
from fedscaffold.sklearn._study import CLASS_COUNTS, Study

TOO_FEW = "too few of the pooled rows"
_FEWEST_RECORD_NUMBERS = 50


class SmallCell(NamedTuple):
    why: str
    """It holds no count, and no category, since that can be a record number."""
    remedy: str


def count_shapes(study: Study) -> Shapes:
    classes = {CLASS_COUNTS: (len(study.classes),)} if study.classes else {}
    return {VALUE_COUNTS: ValueCounts.shape(study.measured_columns), **classes}


def counts_of(study: Study, rows: Rows, min_cell: int) -> Tensors:
    counts = np.array(ValueCounts.of(rows.measured(study)))
    counts[2:, len(study.numeric) : len(study.terms)] = 0  # a category needs its size alone
    for _, columns in _record_numbers(study, ValueCounts(*counts), min_cell):
        counts[:, columns] = 0  # they would show who the site's patients are
    if not study.classes:
        return {VALUE_COUNTS: counts}
    return {
        VALUE_COUNTS: counts,
        CLASS_COUNTS: np.bincount(rows.outcomes, minlength=len(study.classes)),
    }


def own_small_cells(study: Study, rows: Rows, totals: Totals, least: int) -> Iterator[SmallCell]:
    """The small groups that the totals cannot show, but the site's own rows do."""
    own, pooled = ValueCounts.of(rows.measured(study)), ValueCounts(*totals.sums[VALUE_COUNTS])
    for name, _ in _record_numbers(study, own, least):
        why = f"column {quoted(name)} has another category in every row, as record numbers do"
        yield SmallCell(why, "leave the column out")
    # Each site has a single value then, and this one's may differ from all the others'.
    stands_out = (pooled.unusual == 0) & are_few(own.nonzero, least)
    for name, number in _quantities(study):
        if stands_out[number]:
            why = f"{name} is constant at each site, and one has too few values of it"
            yield SmallCell(why, "leave the column out")


def small_cells(study: Study, totals: Totals, least: int) -> Iterator[SmallCell]:
    """Each group of fewer than `least` pooled rows that a sum of the study would single out."""
    counts = ValueCounts(*totals.sums[VALUE_COUNTS])
    if study.classes and (few := are_few(totals.sums[CLASS_COUNTS], least)).any():
        names = listed(np.array(study.classes, object)[few])
        yield SmallCell(f"{TOO_FEW} are in a class", f"merge {names} with another class")
    for name, columns in _categories(study):
        sizes, column = counts.nonzero[columns], f"column {quoted(name)}"
        if (few := are_few(sizes, least)).any():
            names = listed(np.array(study.categories[name], object)[few])
            remedy = f"merge {names} with another category of {quoted(name)}"
            yield SmallCell(f"{TOO_FEW} are in a category of {column}", remedy)
        if are_few(totals.examples - sizes.sum(), least):
            yield SmallCell(f"{TOO_FEW} lack {column}", f"fill in {column}, or drop those rows")
    # Among two values, the imputed mean is a third, which the column's square singles out.
    is_lacking = are_few(totals.examples - counts.present, least) & (counts.beyond_two < least)
    for name, number in _quantities(study):
        if are_few(counts.present[number], least):
            yield SmallCell(f"{TOO_FEW} have {name}", f"do without {name}")
        elif are_few(counts.unusual[number], least):
            yield SmallCell(f"{TOO_FEW} differ from the rest in {name}", f"do without {name}")
        elif is_lacking[number]:
            yield SmallCell(f"{TOO_FEW} lack {name}", f"fill in {name}, or drop those rows")


def _quantities(study: Study) -> Iterator[tuple[str, int]]:
    yield from ((f"column {quoted(name)}", number) for number, name in enumerate(study.numeric))
    if not study.classes:
        yield "the outcome", len(study.terms)


def _categories(study: Study) -> Iterator[tuple[str, slice]]:
    start = len(study.numeric)
    for name, categories in study.categories.items():
        yield name, slice(start, start := start + len(categories))


def _record_numbers(study: Study, own: ValueCounts, least: int) -> Iterator[tuple[str, slice]]:
    for name, columns in _categories(study):
        sizes: Array = own.nonzero[columns]
        if sizes.max() == 1 < least and sizes.sum() >= _FEWEST_RECORD_NUMBERS:
            yield name, columns

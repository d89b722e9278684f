"""A site's table as numbers. Whatever does not fit the study is refused here, on the site."""

import difflib
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Array
from fedscaffold._contract.moments import LARGEST_NUMBER
from fedscaffold._site.summed_rows import columns_of
from fedscaffold.errors import InvalidRequest
from fedscaffold.sklearn._families import family_of
from fedscaffold.sklearn._study import OUTCOME, Study, Value

INCOMPLETE = "incomplete"
"""The sum of the sites' rows that lack a value."""
# Likely names of categories, which pandas reads from a file as missing values.
_READ_AS_MISSING = ("None", "NA", "N/A", "n/a", "NULL", "null")


@dataclass(frozen=True)
class Rows:
    values: Array
    """A column for each of the study's terms, with NaN for a missing number."""
    outcomes: Array
    """The number of each row's class, or its value in a regression."""
    incomplete: int = 0
    """How many of the table's rows lacked a value, whether or not they were dropped."""

    @classmethod
    def read(
        cls, study: Study, table: Any, outcomes: Any, names: tuple[str, str], *, may_be_empty: bool
    ) -> Self:
        """Reads a table and its outcomes. `names` are what the caller calls those two."""
        columns = _columns(table, study.features, names[0])
        where = {name: f"column {quoted(name)} of {names[0]}" for name in columns}
        parts = [_numbers(columns[name], where[name]) for name in study.numeric]
        gaps = {name: np.isnan(part) for name, part in zip(study.numeric, parts, strict=True)}
        for name, categories in study.categories.items():
            positions = _positions(columns[name], categories, where[name], "categories")
            _warn_of_lost_categories(positions, categories, where[name])
            parts.append(positions[:, None] == np.arange(len(categories)))
            gaps[name] = positions < 0
        values = np.vstack([part.T for part in parts], dtype=np.float64).T
        found, gaps[OUTCOME] = _outcomes(study, outcomes, len(values), names)
        is_complete = ~np.any(list(gaps.values()), 0)
        if study.drops_missing:
            values, found = values[is_complete], found[is_complete]
        if not (may_be_empty or len(values)):
            emptiest = quoted(max(gaps, key=lambda name: gaps[name].sum()))
            why = f" without a missing value; column {emptiest} has most" * bool(len(is_complete))
            raise InvalidRequest(f"{names[0]} has no rows{why}")
        return cls(values, found, int((~is_complete).sum()))

    def measured(self, study: Study) -> Array:
        """The study's `measured_columns`."""
        return self.values if study.classes else np.column_stack([self.values, self.outcomes])

    def hashes(self) -> Array:
        """A hash of 64 bits for each row."""
        table = pd.DataFrame(self.values, copy=False).assign(outcome=self.outcomes)
        return np.asarray(pd.util.hash_pandas_object(table, index=False))


def _columns(table: Any, features: list[str], what: str) -> dict[str, pd.Series]:
    names = list(getattr(table, "columns", ()))
    if not any(isinstance(name, str) for name in names):
        array = table if isinstance(table, np.ndarray) else np.asarray(table, object)
        if array.shape[1:] != (len(features),):
            raise InvalidRequest(
                f"{what} must be a DataFrame, or a dense array with a column for each of the "
                f"job's {len(features)} features; its shape is {array.shape}"
            )
        series = (pd.Series(column, copy=False) for column in columns_of(array))
        return dict(zip(features, series, strict=True))
    counts = Counter(names)
    if missing := [name for name in features if name not in counts]:
        others = {str(name).casefold(): name for name in names if name not in features}
        close = difflib.get_close_matches(missing[0].casefold(), others, 1)
        found = [others[close[0]]] if close else names
        raise InvalidRequest(f"{what} has no column {listed(missing)}; it has {listed(found)}")
    if repeated := [name for name in features if counts[name] > 1]:
        raise InvalidRequest(f"{what} has more than one column {listed(repeated)}")
    return {name: pd.Series(table[name]) for name in features}


def _outcomes(
    study: Study, outcomes: Any, rows: int, names: tuple[str, str]
) -> tuple[Array, Array]:
    """The outcomes, and whether each is missing."""
    table, what = names
    if np.shape(outcomes) not in ((rows,), (rows, 1)):
        raise InvalidRequest(
            f"{what} must have one value for each of the {rows} rows of {table}; "
            f"its shape is {np.shape(outcomes)}"
        )
    column = pd.DataFrame(outcomes).iloc[:, 0] if rows else pd.Series([], dtype=float)
    if study.classes:
        found = _positions(column, study.classes, what, "classes")
        missing = found < 0
    else:
        found = _numbers(column, what)
        missing = np.isnan(found)
    if missing.any() and not study.drops_missing:
        raise InvalidRequest(f"{what} is missing in {missing.sum()} rows; leave those rows out")
    family_of(study).check_outcomes(found, what)
    return found, missing


def _numbers(column: pd.Series, what: str) -> Array:
    if column.dtype.kind in "mMc":
        raise InvalidRequest(f"{what} holds {column.dtype}; give it as a number, such as of days")
    if column.dtype.kind not in "fiub":
        given = column.astype(object)
        column = pd.to_numeric(given, errors="coerce")
        if (is_text := column.isna().to_numpy() & ~_is_missing(given)).any():
            raise InvalidRequest(
                f"{what} must hold numbers, with NaN for a missing one, "
                f"and holds {listed(dict.fromkeys(map(str, given[is_text])))}"
            )
    values: Array = column.to_numpy(np.float64, na_value=np.nan)
    if (np.abs(values) > LARGEST_NUMBER).any():
        raise InvalidRequest(f"{what} holds infinity or a value beyond {LARGEST_NUMBER:g}")
    return values


def _positions(column: pd.Series, allowed: Sequence[Value], what: str, kind: str) -> Array:
    """Each value's place in `allowed`, or -1 for a missing one."""
    are_texts = isinstance(allowed[0], str)
    values = column.astype(object) if are_texts else pd.Series(_numbers(column, what))
    index = pd.Index(np.array(allowed, object if are_texts else np.float64))
    positions: Array = index.get_indexer(values)
    if (is_other := (positions < 0) & ~_is_missing(values)).any():
        raise InvalidRequest(
            f"{what} holds {listed(values[is_other].drop_duplicates())}, "
            f"and the job's {kind} are {listed(allowed, 20)}"
        )
    return positions


def _warn_of_lost_categories(positions: Array, categories: Sequence[Value], what: str) -> None:
    for place, category in enumerate(categories):
        if category in _READ_AS_MISSING and -1 in positions and place not in positions:
            warnings.warn(
                f"{what} has missing values and no {quoted(category)}, which pandas reads as "
                "missing; read the file with keep_default_na=False, na_values=['']",
                stacklevel=5,
            )


def _is_missing(column: pd.Series) -> Array:
    return np.asarray(column.isna() | column.isin([""]), bool)

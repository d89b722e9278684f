"""Rows in memory, which know what has changed since they were stored."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from typing import TypeVar

Key = TypeVar("Key")
Row = TypeVar("Row")


class Table(Mapping[Key, Row]):
    """Rows by key, grouped by `group_of` and summed by `measures`, so that no rule scans them."""

    def __init__(
        self,
        rows: Mapping[Key, Row],
        group_of: Callable[[Row], str] = lambda row: "",
        **measures: Callable[[Row], int],
    ) -> None:
        self._rows = dict(rows)
        self._group_of = group_of
        self._groups: defaultdict[str, set[Key]] = defaultdict(set)
        self._measures = measures
        self.sums = dict.fromkeys(measures, 0)
        for key, row in rows.items():
            self._index(key, row)
        self.stored: dict[Key, Row | None] = {}
        """For each changed key, the row that the store still has."""
        self.must_store = False

    def group(self, name: str) -> Set[Key]:
        return self._groups[name]

    def put(self, key: Key, row: Row, *, lazily: bool = False) -> None:
        """Sets a row. A crash may lose one set `lazily`, which waits for the next stored change."""
        self._take_out(key)
        self._rows[key] = row
        self._index(key, row)
        self.must_store |= not lazily

    def remove(self, key: Key) -> None:
        self._take_out(key)
        self._rows.pop(key, None)
        self.must_store = True

    def mark_stored(self) -> None:
        self.stored = {}
        self.must_store = False

    def get(self, key: Key) -> Row | None:  # type: ignore[override]
        return self._rows.get(key)

    def values(self) -> ValuesView[Row]:
        return self._rows.values()

    def __getitem__(self, key: Key) -> Row:
        return self._rows[key]

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[Key]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _index(self, key: Key, row: Row) -> None:
        self._groups[self._group_of(row)].add(key)
        for name, measure in self._measures.items():
            self.sums[name] += measure(row)

    def _take_out(self, key: Key) -> None:
        """Takes a row out of the groups and sums. Its key keeps its place in the order."""
        row = self._rows.get(key)
        self.stored.setdefault(key, row)
        if row is not None:
            self._groups[self._group_of(row)].discard(key)
            for name, measure in self._measures.items():
                self.sums[name] -= measure(row)

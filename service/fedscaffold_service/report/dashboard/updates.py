"""Sends a browser only what has changed since the version of the page that it has."""

import threading
from collections import OrderedDict
from dataclasses import replace
from hashlib import sha256
from typing import Any

import msgspec

from fedscaffold_service.report.charts import Line
from fedscaffold_service.report.page import Drawing, Page

_KEPT_VERSIONS = 32


class Updates:
    def __init__(self) -> None:
        self._sent: OrderedDict[str, Page] = OrderedDict()
        self._lock = threading.Lock()

    def since(self, have: str, page: Page) -> bytes:
        """The changes since version `have`, as JSON. An unknown version gets the whole page."""
        version = sha256(msgspec.json.encode(page)).hexdigest()[:24]
        with self._lock:
            old = self._sent.get(have, Page(""))
            self._sent[version] = page
            self._sent.move_to_end(version)
            if len(self._sent) > _KEPT_VERSIONS:
                self._sent.popitem(last=False)
        update: dict[str, Any] = {"version": version, "incomplete": page.incomplete}
        if version != have:
            update["title"] = page.title
            update["sections"] = [
                {"id": key, "html": None if html == old.sections.get(key) else html}
                for key, html in page.sections.items()
            ]
            update["drawings"] = {
                key: _changes(old.drawings.get(key), drawing)
                for key, drawing in page.drawings.items()
                if drawing != old.drawings.get(key)
            }
        return msgspec.json.encode(update)


def _changes(old: Drawing | None, new: Drawing) -> dict[str, Any]:
    """For each line, how many of its old points to `keep`, and the points that follow them."""
    known = {(line.role, line.label): line for line in (old.lines if old else ())}
    lines = []
    for line in new.lines:
        keep = _shared_points(known.get((line.role, line.label)), line)
        tail = replace(line, rounds=line.rounds[keep:], values=line.values[keep:])
        lines.append({"keep": keep, "line": tail})
    return vars(new) | {"lines": lines}


def _shared_points(old: Line | None, new: Line) -> int:
    if old is None:
        return 0
    pairs = zip(old.rounds, new.rounds, old.values, new.values, strict=False)
    differing = (index for index, (a, b, c, d) in enumerate(pairs) if (a, c) != (b, d))
    return next(differing, min(len(old.rounds), len(new.rounds)))

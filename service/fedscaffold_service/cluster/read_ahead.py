"""Turns the reading of a blob, block by block, into a few large requests in bounded memory.

Blobs never change, so what one call has fetched also serves the others. That matters for the
model and the server's variate, which every site downloads.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from fedscaffold_service.rules.records import Blob

_BUDGET = 128 << 20
_LONGEST_SPAN = 8 << 20
_SPAN_OVERHEAD = 4096
# So that an object that an operator has repaired is read again.
_LIFETIME = 30.0


@dataclass(eq=False)
class _Span:
    key: Blob
    start: int
    end: int
    expires: float
    data: Future[bytes] = field(default_factory=Future)

    @property
    def cost(self) -> int:
        return self.end - self.start + _SPAN_OVERHEAD


class ReadAhead:
    def __init__(self, fetch: Callable[[Blob, int, int], bytes], budget: int = _BUDGET) -> None:
        self._fetch, self._budget = fetch, budget
        self._lock = threading.Lock()
        self._of_blob: dict[Blob, list[_Span]] = {}
        # Each in the order of last use. A span that has been read to its end is evicted first.
        self._unread: OrderedDict[_Span, None] = OrderedDict()
        self._read: OrderedDict[_Span, None] = OrderedDict()
        self._cost = 0

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        with self._lock:
            found = self._find(key, offset, size)
            span = found or self._add(key, offset, size)
            self._mark_used(span, finished=offset + 2 * size > span.end)
        if found is None:
            try:
                span.data.set_result(self._fetch(key, span.start, span.end - span.start))
            except BaseException as error:
                self.forget([key])
                span.data.set_exception(error)
        data, start = span.data.result(), offset - span.start
        if start + size >= len(data) and len(data) < span.end - span.start:  # the blob's end
            with self._lock:
                if span in self._unread:
                    self._mark_used(span, finished=True)
        return data[start : start + size]

    def forget(self, keys: Iterable[Blob]) -> None:
        with self._lock:
            for span in [span for key in keys for span in self._of_blob.get(key, ())]:
                self._remove(span)

    def _find(self, key: Blob, offset: int, size: int) -> _Span | None:
        now = time.monotonic()
        for span in self._of_blob.get(key, ()):
            if span.start <= offset and offset + size <= span.end and now < span.expires:
                return span
        return None

    def _add(self, key: Blob, offset: int, size: int) -> _Span:
        """The more blobs are being read at once, the less of each it fetches ahead."""
        now = time.monotonic()
        for spans in (self._unread, self._read):
            while spans and (oldest := next(iter(spans))).expires <= now:
                self._remove(oldest)
        length = min(_LONGEST_SPAN, self._budget // (8 + 2 * len(self._unread)))
        for other in self._of_blob.get(key, ()):
            if other.start > offset:
                length = min(length, other.start - offset)
        span = _Span(key, offset, offset + size * max(length // size, 1), now + _LIFETIME)
        self._cost += span.cost
        while self._cost > self._budget and (spans := self._read or self._unread):
            self._remove(next(iter(spans)))
        self._of_blob.setdefault(key, []).append(span)
        self._unread[span] = None
        return span

    def _mark_used(self, span: _Span, *, finished: bool) -> None:
        del (self._unread if span in self._unread else self._read)[span]
        (self._read if finished else self._unread)[span] = None

    def _remove(self, span: _Span) -> None:
        del (self._unread if span in self._unread else self._read)[span]
        self._cost -= span.cost
        self._of_blob[span.key].remove(span)
        if not self._of_blob[span.key]:
            del self._of_blob[span.key]

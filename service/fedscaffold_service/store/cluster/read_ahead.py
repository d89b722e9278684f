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

BUDGET = 128 << 20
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
    cost: int
    data: Future[bytes] = field(default_factory=Future)


class ReadAhead:
    def __init__(self, fetch: Callable[[Blob, int, int], bytes], budget: int = BUDGET) -> None:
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
            span = found or self._add(key, offset, self._length(key, offset, size))
            self._mark_used(span, finished=offset + 2 * size > span.end)
        data, start = span.data.result() if found else self._fill(span), offset - span.start
        if start + size >= len(data):
            with self._lock:
                self._mark_used(span, finished=True)
        return data[start : start + size]

    def load(self, key: Blob, size: int) -> None:
        """Fetches the blob's first bytes, for reads that are to come."""
        with self._lock:
            if self._find(key, 0, size):
                return
            span = self._add(key, 0, size)
            self._mark_used(span, finished=True)
        self._fill(span)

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

    def _length(self, key: Blob, offset: int, size: int) -> int:
        """How much to fetch: the more blobs are being read at once, the less of each."""
        now = time.monotonic()
        for spans in (self._unread, self._read):
            while spans and (oldest := next(iter(spans))).expires <= now:
                self._remove(oldest)
        length = min(_LONGEST_SPAN, self._budget // (8 + 2 * len(self._unread)))
        for other in self._of_blob.get(key, ()):
            if other.start > offset:
                length = min(length, other.start - offset)
        return size * max(length // size, 1)

    def _add(self, key: Blob, offset: int, length: int) -> _Span:
        expires = time.monotonic() + _LIFETIME
        span = _Span(key, offset, offset + length, expires, length + _SPAN_OVERHEAD)
        self._cost += span.cost
        while self._cost > self._budget and (spans := self._read or self._unread):
            self._remove(next(iter(spans)))
        self._of_blob.setdefault(key, []).append(span)
        self._unread[span] = None
        return span

    def _fill(self, span: _Span) -> bytes:
        try:
            data = self._fetch(span.key, span.start, span.end - span.start)
        except BaseException as error:
            self.forget([span.key])
            span.data.set_exception(error)
            raise
        span.data.set_result(data)
        with self._lock:
            if span in self._unread or span in self._read:
                past_the_end = span.end - span.start - len(data)
                span.cost -= past_the_end
                self._cost -= past_the_end
        return data

    def _mark_used(self, span: _Span, *, finished: bool) -> None:
        for spans in (self._unread, self._read):
            if span in spans:
                del spans[span]
                (self._read if finished else self._unread)[span] = None
                return

    def _remove(self, span: _Span) -> None:
        del (self._unread if span in self._unread else self._read)[span]
        self._cost -= span.cost
        self._of_blob[span.key].remove(span)
        if not self._of_blob[span.key]:
            del self._of_blob[span.key]

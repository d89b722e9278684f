"""Draws Opacus's Poisson batches in secret, and keeps count so that each serves one step.

Opacus draws them from the loader's generator or the default device's, which a seed gives away. An
engine does not keep its loader, and workers draw ahead of any block, so importing this replaces
the method of the sampler's class.
"""

import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from opacus.utils.uniform_sampler import UniformWithReplacementSampler


@dataclass
class _Draws:
    """One sampler's batches that no step has used, counted by their rows and sample rate."""

    unused: Counter[tuple[int, float]] = field(default_factory=Counter)
    thread: int = 0
    latest: int = 0


_draws: WeakKeyDictionary[object, _Draws] = WeakKeyDictionary()
_lock = threading.Lock()


def use_batch(rows: int, sample_rate: float) -> bool:
    """Whether an unused batch has these rows, and was drawn at no higher rate. It uses that up."""
    sizes = [rows, 0] if rows == 1 else [rows]  # rand_on_empty makes up a row for an empty batch
    with _lock:
        for draws, size in itertools.product(_own_sampler_first(), sizes):
            for batch in draws.unused:
                if batch[0] == size and batch[1] <= sample_rate:
                    draws.unused -= Counter([batch])  # in place
                    return True
    return False


def discard_drawn_batches() -> None:
    """Keeps every batch of the loader's present iterators from serving a step."""
    with _lock:
        for draws in _own_sampler_first()[:1]:
            draws.unused = Counter()


def _own_sampler_first() -> list[_Draws]:
    """Every sampler's draws, from this site's on, which is the one that it drew from last."""
    thread = threading.get_ident()
    return sorted(_draws.values(), key=lambda d: (d.thread == thread, d.latest), reverse=True)


def _secret_batches(sampler: UniformWithReplacementSampler) -> Iterator[list[int]]:
    with _lock:
        draws = _draws.setdefault(sampler, _Draws())
        unused = draws.unused
    for _ in range(sampler.steps):
        lots = np.frombuffer(secrets.token_bytes(4 * sampler.num_samples), np.uint32)
        rows = np.flatnonzero(lots < int(sampler.sample_rate * 2**32)).tolist()
        with _lock:
            unused[len(rows), sampler.sample_rate] += 1
            draws.thread, draws.latest = threading.get_ident(), time.monotonic_ns()
        yield rows


UniformWithReplacementSampler.__iter__ = _secret_batches

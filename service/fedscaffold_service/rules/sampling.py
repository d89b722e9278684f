"""The order in which an attempt at a round invites members."""

import heapq
from collections.abc import Callable, Iterable

from xxhash import xxh3_64_intdigest

Rank = Callable[[str], int]


def ranking(seed: int, number: int, attempt: int) -> Rank:
    salt = xxh3_64_intdigest(f"{number}/{attempt}".encode(), seed)
    return lambda name: xxh3_64_intdigest(name.encode(), salt)


def first_ranked(names: Iterable[str], count: int, rank: Rank) -> list[str]:
    return heapq.nsmallest(count, names, key=rank)

"""One site of the soak. It writes down each receipt, and a checksum of the model that it got.

Its loss is ½ Σ a · (w − b)², with its own `a` and `b`, so the optimum has a closed form. Each
update also adds 1 to the site's own element of `tally`, so the model shows how it was counted.
The sites are of unequal size, which the job learns from their sums or their first updates.
"""

import random
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedscaffold import Client

SIZE = 2000
_STEPS, _RATE, _RESENT_SHARE = 5, 0.2, 0.05

Vector = NDArray[np.float64]


def name_of(number: int) -> str:
    return f"site-{number:02}"


def examples_of(number: int) -> int:
    return number + 1


def loss_of(number: int) -> tuple[Vector, Vector]:
    generator = np.random.default_rng(number)
    return generator.uniform(0.5, 2, SIZE), generator.normal(number, 5, SIZE)


def train(addresses: list[str], job: str, number: int, receipts: Path, gives_sums: bool) -> None:
    (a, b), noise = loss_of(number), np.random.default_rng()
    own = {"name": name_of(number), "state_dir": receipts.with_name(name_of(number))}
    with Client(addresses, job=job, **own) as client, receipts.open("a", 1) as log:
        if gives_sums:
            client.submit_sums({"b": b}, examples=examples_of(number))
        for round in client.rounds():
            w, tally = round.weights["w"], round.weights["tally"]
            checksum, mean_gradient = zlib.crc32(w.tobytes()), np.zeros(SIZE)
            for _ in range(_STEPS):
                gradient = a * (w - b)
                mean_gradient += gradient / _STEPS
                w -= _RATE * (gradient + round.correction["w"])
            tally[number] += 1
            variate = {"w": mean_gradient, "tally": noise.normal(size=tally.size)}
            variate = {name: variate[name] for name in round.correction}
            form = {"variate": variate} if number % 2 else {"lr_sum": _STEPS * _RATE}
            for _ in range(1 + (random.random() < _RESENT_SHARE)):
                status = round.submit(round.weights, examples=examples_of(number), **form).status
                log.write(f"{round.number} {status} {checksum}\n")

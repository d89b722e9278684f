"""One site of the soak: `soak_site.py ADDRESS NUMBER RECEIPTS`. It writes down each receipt.

Its loss is ½ Σ a · (w − b)², with its own `a` and `b`, so the optimum has a closed form. Each
update also adds 1 to the site's own element of `tally`, so the model shows how it was counted.
"""

import random
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedscaffold import Client

JOB, SIZE = "soak", 5000
_STEPS, _RATE, _RESENT_SHARE = 5, 0.1, 0.05

Vector = NDArray[np.float64]


def name_of(number: int) -> str:
    return f"site-{number:02}"


def loss_of(number: int) -> tuple[Vector, Vector]:
    generator = np.random.default_rng(number)
    return generator.uniform(0.5, 2, SIZE), generator.normal(number, 5, SIZE)


def train(address: str, number: int, receipts: Path) -> None:
    a, b = loss_of(number)
    with Client(address, job=JOB, name=name_of(number)) as client, receipts.open("a", 1) as log:
        for round in client.rounds():
            w, tally = round.weights["w"], round.weights["tally"]
            mean_gradient = np.zeros(SIZE)
            for _ in range(_STEPS):
                gradient = a * (w - b)
                mean_gradient += gradient / _STEPS
                w -= _RATE * (gradient + round.correction["w"])
            tally[number] += 1
            variate = {"w": mean_gradient, "tally": np.random.default_rng().normal(size=tally.size)}
            form = {"variate": variate} if number % 2 else {"lr_sum": _STEPS * _RATE}
            for _ in range(1 + (random.random() < _RESENT_SHARE)):
                log.write(f"{round.number} {round.submit(round.weights, **form).status}\n")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))

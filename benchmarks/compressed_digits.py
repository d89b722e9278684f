"""How near the demo's digits problem comes to its pooled optimum, with each compression.

Run it with `python -m benchmarks.compressed_digits`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import product

import numpy as np
from numpy.typing import NDArray

from fedscaffold import Client, Coordinator, Round
from fedscaffold_service import LocalService
from fedscaffold_service.cli.demo.digits import Digits

Array = NDArray[np.float64]
Gradient = Callable[[Array], Array]
STEPS = 20
UPLOADS_AND_DOWNLOADS = [(None, None), ("bfloat16", None), ("int8", None), ("int8", "int8")]


class SGD:
    def __init__(self, gradient: Gradient, lr: float = 0.1) -> None:
        self._gradient, self._lr = gradient, lr

    def train(self, round: Round) -> None:
        w = round.weights["w"]
        for _ in range(STEPS):
            w -= self._lr * (self._gradient(w) + round.correction["w"])
        round.submit({"w": w}, lr_sum=STEPS * self._lr)


class Adam:
    def __init__(self, gradient: Gradient, lr: float = 0.001) -> None:
        self._gradient, self._lr = gradient, lr
        self._steps, self._mean, self._square = 0, 0.0, 0.0

    def train(self, round: Round) -> None:
        w, raw = round.weights["w"], []
        for _ in range(STEPS):
            raw.append(self._gradient(w))
            corrected = raw[-1] + round.correction["w"]
            self._steps += 1
            self._mean = 0.9 * self._mean + 0.1 * corrected
            self._square = 0.999 * self._square + 0.001 * corrected**2
            scale = np.sqrt(self._square / (1 - 0.999**self._steps)) + 1e-8
            w -= self._lr * self._mean / (1 - 0.9**self._steps) / scale
        round.submit({"w": w}, variate={"w": np.mean(raw, axis=0)})


def train(
    address: str,
    job: str,
    sites: list[SGD | Adam],
    start: Array,
    rounds: int,
    compression: str | None,
    download_compression: str | None,
) -> Array:
    with ExitStack() as stack:
        names = [str(number) for number in range(len(sites))]
        made = stack.enter_context(Coordinator(address)).create_job(
            job,
            {"w": start},
            sites=names,
            rounds=rounds,
            download_compression=download_compression,
        )
        clients = [
            stack.enter_context(Client(address, job=job, name=name, compression=compression))
            for name in names
        ]
        for _ in range(rounds + 1):
            for client, site in zip(clients, sites, strict=True):
                if (round := client.fetch_round()) is not None:
                    site.train(round)
        return made.weights()["w"]


def main() -> None:
    digits = Digits.load()
    optimum = digits.optimum()
    with LocalService() as service:
        for optimizer, (up, down) in product((SGD, Adam), UPLOADS_AND_DOWNLOADS):
            name = f"{optimizer.__name__}, up {up}, down {down}"
            sites = [optimizer(share.gradient) for share in digits.split()]
            start = np.zeros_like(optimum)
            w = train(service.address, name, sites, start, 400, up, down)
            print(
                f"{name}: {np.linalg.norm(w - optimum) / np.linalg.norm(optimum):.1e}", flush=True
            )


if __name__ == "__main__":
    main()

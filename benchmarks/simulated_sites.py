"""The simulator's memory and CPU time with many large sites, beside SCAFFOLD in a plain loop.

Run `python -m benchmarks.simulated_sites`, on Linux.
"""

import resource
import time

import numpy as np

from fedscaffold import Client
from fedscaffold._contract.manifest import Array
from fedscaffold_service.simulation import simulate

SITES, PARAMETERS, ROUNDS, STEPS, RATE = 100, 1_000_000, 3, 10, 0.1


def train(w: Array, correction: Array, optimum: int) -> None:
    for _ in range(STEPS):
        w -= RATE * (w - optimum + correction)


def site(client: Client, data: list[int]) -> None:
    for round in client.rounds():
        train(round.weights["w"], round.correction["w"], data[0])
        round.submit(round.weights, lr_sum=STEPS * RATE)


def plain_loop() -> None:
    x, c, *variates = np.zeros((2 + SITES, PARAMETERS), np.float32)
    for _ in range(ROUNDS):
        models = np.zeros(PARAMETERS)
        for number, variate in enumerate(variates):
            train(w := x.copy(), correction := c - variate, number)
            variate[:] = (x - w) / (STEPS * RATE) - correction
            models += w
        x[:], c[:] = models / SITES, sum(variates) / SITES


def main() -> None:
    def peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    before, start = peak_bytes(), time.process_time()
    model, shares = {"w": np.zeros(PARAMETERS, np.float32)}, [[n] for n in range(SITES)]
    simulate(model, site, shares, {"it": {}}, rounds=ROUNDS, seeds=1, baselines=(), progress=False)
    seconds, copies = time.process_time() - start, (peak_bytes() - before) / 4 / PARAMETERS / SITES
    start = time.process_time()
    plain_loop()
    plain = time.process_time() - start
    print(f"{copies:.1f} copies for each site; {seconds:.1f} s, {seconds / plain:.1f} times")


if __name__ == "__main__":
    main()

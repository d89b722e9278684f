"""The rounds that server momentum saves on the demo's problem, and what the simulator costs.

Run it with `python -m benchmarks.simulated_digits`.
"""

import gc
import timeit

import numpy as np

from fedscaffold import Client
from fedscaffold_service.cli.demo.digits import Digits
from fedscaffold_service.simulation import simulate

from .compressed_digits import SGD

ROUNDS = 400
REPEATS = 9


def train(client: Client, share: Digits) -> None:
    for round in client.rounds():
        SGD(share.gradient).train(round)


def idle(client: Client, share: Digits) -> None:
    for round in client.rounds():
        _ = round.correction  # as a site that trains does
        round.submit(round.weights, lr_sum=1)


def main() -> None:
    digits = Digits.load()
    optimum = digits.optimum()

    def distance(weights: dict) -> dict:
        return {"distance": np.linalg.norm(weights["w"] - optimum) / np.linalg.norm(optimum)}

    def runs(site, settings: dict, **more) -> list:
        usual = {"evaluate": distance, "seeds": 1, "baselines": (), "progress": False}
        start = {"w": np.zeros_like(optimum)}
        return simulate(start, site, digits.split(), settings, rounds=ROUNDS, **usual, **more).runs

    seconds = timeit.repeat(lambda: runs(idle, {"idle": {}}), gc.enable, number=1, repeat=REPEATS)
    least, median, most = np.quantile(seconds, [0, 0.5, 1]) / ROUNDS * 1000
    print(f"without training: {median:.1f} ms a round ({least:.1f} to {most:.1f})", flush=True)
    for run in runs(train, {str(beta): {"server_momentum": beta} for beta in (0, 0.5, 0.7, 0.9)}):
        far = [number for number, metrics in run.curve.items() if metrics["distance"] > 1e-4]
        print(
            f"momentum {run.setting}: within 1e-4 from round {max(far) + 1}, "
            f"{run.results['last']['distance']:.1e} at the end"
        )


if __name__ == "__main__":
    main()

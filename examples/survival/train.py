"""Unequal centres fit one Cox model, stratified by centre, as if their rows were pooled.

With strata, a patient is compared only with others of the same centre. The log likelihood is
therefore a sum over the centres, and each can work out its own gradient.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from centres import CENTRES, COVARIATES, patients

from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService

ROUNDS, STEPS, LEARNING_RATE = 30, 5, 0.5


def gradient(beta: np.ndarray, X: np.ndarray, time: np.ndarray, died: np.ndarray) -> np.ndarray:
    """Of the negative log partial likelihood for each row. Tied times are treated as by Breslow."""
    at_risk = time >= time[died, None]  # a row for each death
    hazards = at_risk * np.exp(X @ beta)
    expected = hazards @ X / hazards.sum(axis=1, keepdims=True)
    return (expected - X[died]).sum(axis=0) / len(X)


def train_centre(address: str, centre: str) -> None:
    X, time, died = patients(centre)
    with Client(address, job="survival", name=centre) as client:
        for round in client.rounds():
            beta, correction = round.weights["beta"], round.correction["beta"]
            for _ in range(STEPS):
                beta -= LEARNING_RATE * (gradient(beta, X, time, died) + correction)
            round.submit({"beta": beta}, lr_sum=STEPS * LEARNING_RATE, examples=len(X))


def main() -> None:
    with LocalService() as service, Coordinator(service.address) as coordinator:
        initial = {"beta": np.zeros(len(COVARIATES))}
        job = coordinator.create_job("survival", initial, sites=list(CENTRES), rounds=ROUNDS)
        with ThreadPoolExecutor(len(CENTRES)) as threads:
            list(threads.map(partial(train_centre, service.address), CENTRES))
        for covariate, beta in zip(COVARIATES, job.weights()["beta"], strict=True):
            print(f"{covariate}: hazard ratio {np.exp(beta):.4f}")


if __name__ == "__main__":
    main()

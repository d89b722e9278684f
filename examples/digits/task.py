"""Softmax regression on scikit-learn's digits, split by label between three sites."""

import numpy as np
from sklearn.datasets import load_digits

SITES = ("site-1", "site-2", "site-3")
STEPS, LEARNING_RATE, L2 = 20, 0.2, 0.01


def initial_weights() -> np.ndarray:
    """A row for each of 64 pixels and the bias, and a column for each digit."""
    return np.zeros((65, 10))


class Shard:
    """One site's third of the data, which holds four of the ten digits."""

    def __init__(self, site: str) -> None:
        pixels, labels = load_digits(return_X_y=True)
        rows = np.array_split(np.argsort(labels, kind="stable"), len(SITES))[SITES.index(site)]
        self.features = np.column_stack([pixels[rows] / 16, np.ones(len(rows))])
        self.targets = np.eye(10)[labels[rows]]
        self.size = len(rows)

    def train(self, w: np.ndarray, correction: np.ndarray) -> np.ndarray:
        for _ in range(STEPS):
            gradient = self.features.T @ (self._predict(w) - self.targets) / self.size + L2 * w
            w = w - LEARNING_RATE * (gradient + correction)
        return w

    def loss_and_accuracy(self, w: np.ndarray) -> tuple[float, float]:
        predicted = self._predict(w)
        loss = -np.log(predicted[self.targets == 1]).mean() + L2 / 2 * np.sum(w * w)
        return float(loss), float(np.mean(predicted.argmax(1) == self.targets.argmax(1)))

    def _predict(self, w: np.ndarray) -> np.ndarray:
        scores = self.features @ w
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

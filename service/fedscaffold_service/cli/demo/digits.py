"""Softmax regression on scikit-learn's handwritten digits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedscaffold._contract.checks import needs_extra
from fedscaffold._contract.manifest import Array

L2 = 0.01
CLASSES = 10
SITES = 10


@dataclass(frozen=True)
class Digits:
    features: Array
    labels: Array

    @classmethod
    def load(cls) -> Self:
        """Sorted by label, with the pixels scaled to [0, 1] and a constant 1 for the bias.

        The last few are left out, so that the sites' shares are equal and weigh the same.
        """
        with needs_extra("demo"):
            from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        order = np.argsort(labels, kind="stable")[: len(labels) // SITES * SITES]
        return cls(np.column_stack([pixels[order] / 16, np.ones(len(order))]), labels[order])

    def __len__(self) -> int:
        return len(self.labels)

    def split(self) -> list["Digits"]:
        pieces = np.split(np.arange(len(self)), SITES)
        return [Digits(self.features[rows], self.labels[rows]) for rows in pieces]

    def gradient(self, w: Array) -> Array:
        errors = self._probabilities(w)
        errors[self.labels, np.arange(len(self))] -= 1
        gradient: Array = errors @ self.features / len(self) + L2 * w
        return gradient

    def loss(self, w: Array) -> float:
        right = self._probabilities(w)[self.labels, np.arange(len(self))]
        return float(-np.log(right).mean() + L2 / 2 * np.sum(w * w))

    def accuracy(self, w: Array) -> float:
        return float(np.mean((w @ self.features.T).argmax(axis=0) == self.labels))

    def optimum(self) -> Array:
        """The optimum, by scikit-learn's Newton solver, which shares no code with training."""
        from sklearn.linear_model import LogisticRegression

        solver = LogisticRegression(
            C=1 / (L2 * len(self)), fit_intercept=False, solver="newton-cg", tol=1e-10
        )
        optimum: Array = solver.fit(self.features, self.labels).coef_
        return optimum

    def _probabilities(self, w: Array) -> Array:
        """A row for each class, and a column for each example."""
        scores = w @ self.features.T
        odds: Array = np.exp(scores - scores.max(axis=0))
        odds /= odds.sum(axis=0)
        return odds

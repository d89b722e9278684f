"""Softmax regression on scikit-learn's digits. Each label is at one site only."""

import torch
from sklearn.datasets import load_digits


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Linear(64, 10)


def load_data(site: int, sites: int) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    own = labels % sites == site
    return torch.tensor(images[own] / 16, dtype=torch.float32), torch.tensor(labels[own])


@torch.no_grad()
def score(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    logits = model(images)
    return {
        "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
        "accuracy": (logits.argmax(dim=1) == labels).float().mean().item(),
    }

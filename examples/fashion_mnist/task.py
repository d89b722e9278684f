"""The data, its split over sites, and the network that both examples train."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def read(directory: Path, part: str) -> TensorDataset:
    """`part` is "train" or "t10k"."""
    if not (directory / f"{part}-images-idx3-ubyte.gz").exists():
        raise SystemExit(
            f"Fashion-MNIST is not in {directory}: run `apt-get install dataset-fashion-mnist`, "
            "or pass --data with the folder of its four .gz files"
        )

    def values(name: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((directory / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    images = values("images-idx3", 16).view(-1, 1, 28, 28).float().div_(127.5).sub_(1)
    return TensorDataset(images, values("labels-idx1", 8).long())


def share(data: TensorDataset, site: int, sites: int) -> TensorDataset:
    """A site's slice of the examples sorted by label: five sites get two labels each."""
    return TensorDataset(*data[data.tensors[1].argsort(stable=True).chunk(sites)[site]])


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=4, padding=2),
        nn.Tanh(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32 * 3 * 3, 10),
    )


@torch.no_grad()
def loss_and_accuracy(model: nn.Module, data: TensorDataset) -> tuple[float, float]:
    images, labels = data.tensors
    logits = torch.cat([model(batch) for batch in images.split(500)])
    accuracy = (logits.argmax(1) == labels).float().mean()
    return nn.functional.cross_entropy(logits, labels).item(), accuracy.item()

"""SCAFFOLD around an existing PyTorch training loop. docs/pytorch.md is the guide."""

from fedscaffold._contract.checks import needs_extra

with needs_extra("torch"):
    import torch  # noqa: F401

from fedscaffold.torch._block.training import Training, train
from fedscaffold.torch._model.description import create_job, frozen_tensors
from fedscaffold.torch._model.loading import load
from fedscaffold.torch._refit.job import create_refit_job, refit
from fedscaffold.torch._shared_rounds import rounds

__all__ = [
    "Training",
    "create_job",
    "create_refit_job",
    "frozen_tensors",
    "load",
    "refit",
    "rounds",
    "train",
]

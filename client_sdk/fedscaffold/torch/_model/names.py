"""The names that a job knows a model's state by, whatever the model is wrapped in."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from fedscaffold._contract.checks import listed
from fedscaffold._contract.module_names import name_clash, without_wrappers
from fedscaffold.errors import InvalidRequest

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class ModelState:
    """A model's `state_dict`, aliases included.

    Attributes:
        original: As the model gave it.
        job_names: The job's name for each of its keys.
        tensors: The entries that can travel, by the job's names. Most are the model's own
            parameters and buffers, but extra state and what a hook adds may be copies.
        opaque: The other entries, such as packed quantized weights and extra state in a dict.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidRequest(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        self.original = model.state_dict(keep_vars=True)
        reachable = {id(value) for value in self.original.values()}
        if hidden := [
            n for n, p in model.named_parameters() if p.requires_grad and id(p) not in reachable
        ]:
            raise InvalidRequest(
                f"the model's state_dict() hides or copies {listed(hidden)}; "
                "make it give the parameters themselves, or, if it is an Opacus layer, "
                "put it inside another module"
            )
        parallel = {
            f"{path}.module".removeprefix(".")
            for path, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, _PARALLEL)
        }
        self.job_names = without_wrappers(self.original, parallel)
        self.tensors: dict[str, torch.Tensor] = {}
        self.opaque: dict[str, Any] = {}
        for key, name in self.job_names.items():
            value = self.original[key]
            if not isinstance(value, torch.Tensor) or value.is_quantized:
                self.opaque[name] = value
            elif self.tensors.setdefault(name, value) is not value:
                raise name_clash(name)


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return ModelState(model).tensors


def matching(entries: Mapping[str, object], patterns: Collection[str]) -> set[str]:
    """Every name of each tensor that a pattern matches under one of its names."""
    named = {name for name in entries if any(fnmatchcase(name, pattern) for pattern in patterns)}
    tensors = {id(entries[name]) for name in named if isinstance(entries[name], torch.Tensor)}
    return named | {name for name, value in entries.items() if id(value) in tensors}

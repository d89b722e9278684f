"""Gives each run the model and the data as the user gave them, whatever earlier runs changed."""

import copy
import dataclasses
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fedscaffold import InvalidRequest
from fedscaffold._contract.checks import quoted
from fedscaffold_service.simulation._turns import seed_of, seeded, seeding_torch


class FirstModel:
    """Keeps a model's weights as they were, since the user's functions may load others into it."""

    def __init__(self, model: Any) -> None:
        self.is_study = hasattr(model, "get_params")
        if not (isinstance(model, Mapping) or _is_module(model) or self.is_study):
            raise InvalidRequest(
                "model must be a PyTorch module, a dict of arrays, a scikit-learn estimator or a "
                f"function that makes one, not {quoted(model)}"
            )
        self._module = model if _is_module(model) else None
        kept = dict(model) if isinstance(model, Mapping) else model
        self._weights = copy.deepcopy(kept if self._module is None else model.state_dict())

    def restored(self) -> Any:
        if self._module is None:
            return self._weights
        torch = sys.modules["torch"]
        made = [each for each in self._module.parameters() if not torch.nn.parameter.is_lazy(each)]
        with torch.inference_mode(any(each.is_inference() for each in made)):
            self._module.load_state_dict(self._weights)
        return self._module


def first_models(model: Any, seeds: list[int]) -> dict[int, FirstModel]:
    """Each seed's model, all made before any training, since they may share a pretrained body."""
    if _is_module(model) or not callable(model):
        return dict.fromkeys(seeds, FirstModel(model))

    def make(seed: int) -> FirstModel:
        with seeded(seed_of(seed, 0)):
            return FirstModel(model())

    return {seed: seeding_torch(partial(make, seed)) for seed in seeds}


def own_copy(data: Any) -> Any:
    """A copy for a site that changes its data in place. What may lie in files is not copied."""
    torch = sys.modules.get("torch")
    if isinstance(data, np.ndarray):
        return copy.copy(data) if data.flags.writeable and not isinstance(data, np.memmap) else data
    if hasattr(data, "iloc") or hasattr(data, "tocsr"):  # a DataFrame, or a sparse matrix
        return data.copy()
    if torch and torch.is_tensor(data):
        return data.detach().clone().requires_grad_(data.requires_grad)
    if torch and type(data) is torch.utils.data.TensorDataset:
        return type(data)(*own_copy(data.tensors))
    if isinstance(data, dict):
        same = copy.copy(data)
        for name, part in data.items():
            same[name] = own_copy(part)
        return same
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        fields = {field.name for field in dataclasses.fields(data)}
        for name in fields.union(getattr(data, "__dict__", ())):  # a frozen one refuses setattr
            object.__setattr__(record, name, own_copy(getattr(data, name, None)))
        return record
    if type(data) in (tuple, list) or hasattr(data, "_make"):
        return getattr(data, "_make", type(data))(map(own_copy, data))
    return data


def _is_module(model: Any) -> bool:
    return hasattr(model, "state_dict") and not isinstance(model, type)

"""What the user's hooks and loaders keep, which no evaluation or restart may change."""

import copy
import random
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_LIBRARIES = ("lightning.", "pytorch_lightning.", "transformers.")
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_LARGEST_COPIED = 1 << 20  # elements; a larger tensor is data, and no running result


def is_users(callback: object) -> bool:
    return not type(callback).__module__.startswith(_LIBRARIES)


class UserState:
    """The random generators, the callbacks' state and which parameters are frozen.

    Build it before any hook has run.
    """

    def __init__(
        self, model: torch.nn.Module, owners: Iterable[Any], loaders: Callable[[], Iterable[Any]]
    ) -> None:
        """`owners` are the objects that have hooks."""
        self._model, self._loaders = model, loaders
        self._owners: dict[str, Any] = {}
        counts = Counter[str]()
        for owner in owners:
            counts[kind := type(owner).__name__] += 1
            self._owners[f"{kind} {counts[kind]}"] = owner
        self._first = {key: _marks_of(owner) for key, owner in self._owners.items()}
        self._first_trained = self._trained()

    def random_state(self) -> dict[str, Any]:
        kind, words, *rest = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(words).tolist(), *rest),
            "torch": [generator.get_state() for generator in self._generators()],
            "devices": [torch.get_device_module(d).get_rng_state(d) for d in self._devices()],
        }

    def set_random_state(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        for generator, kept in zip(self._generators(), state["torch"], strict=False):
            generator.set_state(kept)
        for device, kept in zip(self._devices(), state["devices"], strict=False):
            torch.get_device_module(device).set_rng_state(kept, device)

    @contextmanager
    def same_random_state(self) -> Iterator[None]:
        before = self.random_state()
        try:
            yield
        finally:
            self.set_random_state(before)

    def state_dict(self) -> dict[str, Any]:
        """Each owner's own `state_dict`, or else the attributes that its hooks have changed."""
        declared, changed, copies = {}, {}, {}
        for key, owner in self._owners.items():
            is_callback = hasattr(owner, "state_dict") and owner is not self._model
            if is_callback and (state := owner.state_dict()) and _mark_of(state):
                declared[key] = state
            elif is_users(owner):
                first = self._first[key]
                names = [n for n, mark in _marks_of(owner).items() if mark != first.get(n)]
                changed[key] = {name: vars(owner)[name] for name in names}
                copies[key] = {name: m.state_dict() for name, m in self._copies_in(owner).items()}
        state = {"declared": declared, "changed": changed, "copies": copies}
        on_cpu = [tensor.is_cpu for tensor in tree_leaves(state) if torch.is_tensor(tensor)]
        return {"state": state, "on_cpu": on_cpu, "trained": (self._first_trained, self._trained())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A tensor that was on any device goes to this process's."""
        on_cpu, device = iter(saved["on_cpu"]), next(iter(self._devices()), "cpu")
        state = tree_map_only(
            torch.Tensor, lambda t: t if next(on_cpu) else t.to(device), saved["state"]
        )
        for key, owner in self._owners.items():
            if key in state["declared"]:
                owner.load_state_dict(state["declared"][key])
            vars(owner).update(state["changed"].get(key, {}))
            for name, module in self._copies_in(owner).items():
                if name in state["copies"].get(key, {}):
                    module.load_state_dict(state["copies"][key][name])
        first, last = saved["trained"]
        if first == self._first_trained:  # or else the user has chosen others since
            for parameter, is_trained in zip(self._model.parameters(), last, strict=False):
                parameter.requires_grad_(is_trained)

    def _copies_in(self, owner: object) -> dict[str, torch.nn.Module]:
        """A callback's copies of the model or of a part, as for a moving average."""
        parts = {type(module) for module in self._model.modules()}
        own = {id(module) for module in self._model.modules()}
        attributes = vars(owner).items()
        return {name: m for name, m in attributes if type(m) in parts and id(m) not in own}

    def _trained(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._model.parameters()]

    def _generators(self) -> list[torch.Generator]:
        parts = [each for x in self._loaders() for each in (x, getattr(x, "sampler", None))]
        found = [getattr(part, "generator", None) for part in parts]
        return [torch.default_generator, *(g for g in found if isinstance(g, torch.Generator))]

    def _devices(self) -> list[torch.device]:
        return sorted({p.device for p in self._model.parameters() if not p.is_cpu}, key=str)


@contextmanager
def attributes_kept(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Lets hooks work on copies of these modules' plain attributes, such as a best loss so far."""
    before = [(vars(module), dict(vars(module))) for module in modules]
    for attributes, _ in before:
        for name in attributes.keys() - _OF_EVERY_MODULE:
            attributes[name] = _working_copy(attributes[name])
    try:
        yield
    finally:
        for attributes, kept in before:
            attributes.clear()
            attributes.update(kept)


def _working_copy(value: Any) -> Any:
    if type(value) is torch.Tensor and value.numel() <= _LARGEST_COPIED:
        return value.clone()
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: copy.copy(each) for key, each in value.items() if type(each) is list})
        return twin
    return copy.copy(value) if isinstance(value, list | set) else value


def _marks_of(owner: object) -> dict[str, object]:
    """A mark for each attribute that a file can hold. A module's private ones are its library's."""
    is_module = isinstance(owner, torch.nn.Module)
    return {
        name: mark
        for name, value in vars(owner).items()
        if not (is_module and (name.startswith("_") or name in _OF_EVERY_MODULE))
        and (mark := _mark_of(value))
    }


def _mark_of(value: Any) -> object:
    """Differs once the value has changed. It is None unless a file can hold the value."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or isinstance(value, np.number):
        return (value,)
    if kind is torch.Tensor:
        return id(value), 0 if value.is_inference() else value._version
    if kind in (list, tuple, dict, OrderedDict):
        marks = [_mark_of(each) for each in (value.items() if isinstance(value, dict) else value)]
        return (kind, marks) if all(marks) else None
    return None

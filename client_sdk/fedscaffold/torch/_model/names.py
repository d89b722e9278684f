"""A model's state, by the names that a job knows it by, whatever the model is wrapped in.

Entries that are not plain tensors cannot travel. A quantized layer's packed weights never change,
so the job holds their SHA-256 fingerprint as a frozen tensor, and a site with other weights is
refused. Extra state may change, so it gets a warning.
"""

import hashlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.module_names import is_extra_state, name_clash, without_wrappers
from fedscaffold._contract.wire import raw_bytes
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import to_array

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
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        for module in self.modules.values():
            if "support_avx512bf16_for_cpu" in vars(module):
                _keep_unpacked(module)
        self.original = model.state_dict(keep_vars=True)
        reachable = {id(value) for value in self.original.values()}
        if hidden := [
            f"{path}.{name}".removeprefix(".")
            for path, module in self.modules.items()
            for name, p in module._parameters.items()
            if id(p) not in reachable and p is not None and p.requires_grad
        ]:
            raise InvalidRequest(
                f"the model's state_dict() hides or copies {listed(hidden)}; "
                "make it give the parameters themselves, or, if it is an Opacus layer, "
                "put it inside another module"
            )
        self._parallel = {
            f"{path}.module".removeprefix(".")
            for path, module in self.modules.items()
            if isinstance(module, _PARALLEL)
        }
        self.job_names = without_wrappers(self.original, self._parallel)
        self.tensors: dict[str, torch.Tensor] = {}
        self.opaque: dict[str, Any] = {}
        for key, name in self.job_names.items():
            value = self.original[key]
            if not isinstance(value, torch.Tensor) or value.is_quantized:
                self.opaque[name] = value
            elif self.tensors.setdefault(name, value) is not value:
                raise name_clash(name)

    @cached_property
    def layers(self) -> dict[str, torch.nn.Module]:
        """The modules, by the prefix that the job's names have under each, such as "head."."""
        prefixes = [path and f"{path}." for path in self.modules]
        # The root has no prefix, and must not keep the others from losing theirs.
        plain = without_wrappers(prefixes[1:], self._parallel)
        return {plain.get(p, p): m for p, m in zip(prefixes, self.modules.values(), strict=True)}


def _keep_unpacked(layer: Any) -> None:
    """Keeps a 4-bit layer from a layout for inference on CPUs, from which it cannot go back."""
    layer.support_avx512bf16_for_cpu = False
    if getattr(layer.quant_state, "packing_format_for_cpu", False):
        raise InvalidRequest(
            "bitsandbytes has repacked this 4-bit model for inference on the CPU, after which it "
            "cannot be trained or saved; load it anew, and give it to the job before evaluating it"
        )


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return ModelState(model).tensors


def first_names(model: torch.nn.Module) -> dict[int, str]:
    """Maps the `id` of each tensor to the first of its names."""
    return {id(tensor): name for name, tensor in reversed(named_tensors(model).items())}


def matching(entries: Mapping[str, object], patterns: Collection[str]) -> set[str]:
    """Every name of each tensor that a pattern matches under one of its names."""
    if not patterns:
        return set()
    named = {name for name in entries if any(fnmatchcase(name, pattern) for pattern in patterns)}
    tensors = {id(entries[name]) for name in named if isinstance(entries[name], torch.Tensor)}
    return named | {name for name, value in entries.items() if id(value) in tensors}


def fingerprints(opaque: Mapping[str, object], local: Collection[str]) -> Tensors:
    stays = matching(opaque, local)
    shared = {name: value for name, value in opaque.items() if name not in stays}
    _warn_of([name for name, value in shared.items() if is_extra_state(name) and value is not None])
    return {name: _fingerprint(value) for name, value in shared.items() if not is_extra_state(name)}


def without_fingerprints(
    weights: Tensors, opaque: Mapping[str, object], local: Collection[str]
) -> Tensors:
    """The weights less their fingerprints, which it checks against the model first."""
    ours = fingerprints(opaque, local)
    if other := [n for n in ours if n in weights and not np.array_equal(ours[n], weights[n])]:
        raise InvalidRequest(
            f"{listed(other)} cannot be loaded, as quantized weights cannot, and the job's differ; "
            "build this model from the same base as the job's, quantized in the same way"
        )
    _warn_of([name for name in ours if name not in weights])
    return {name: array for name, array in weights.items() if name not in ours}


def _warn_of(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"a job cannot carry {listed(names)}, so each site keeps its own; "
            "if that is what you want, list them in the job's local=, and else make them tensors",
            stacklevel=1,
        )


def _fingerprint(value: object) -> Array:
    hasher = hashlib.sha256()
    for part in _parts(value):
        hasher.update(part)
    return np.frombuffer(hasher.digest(), np.uint8)


def _parts(value: object) -> Iterator[bytes | memoryview]:
    match value:
        case torch.Tensor():
            yield repr(tuple(value.shape)).encode()
            yield raw_bytes(to_array(value.dequantize() if value.is_quantized else value))
        case torch.ScriptObject():
            yield from _parts(value.__getstate__())
        case Mapping():
            yield from _parts(list(value.items()))
        case list() | tuple():
            for item in value:
                yield from _parts(item)
        case np.ndarray() if not value.dtype.hasobject:
            yield raw_bytes(value)
        case str() | bytes() | int() | float() | torch.dtype():
            yield repr(value).encode()
        case _:  # its repr may hold an address, which differs on each site
            yield type(value).__name__.encode()

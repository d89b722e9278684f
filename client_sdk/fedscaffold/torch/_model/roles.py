"""Tells the shared model from what else a module holds, and finds the settings that shape it."""

import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.loss import _Loss

from fedscaffold._contract.module_names import NEW_IN_BASE, is_loss_weight, setting_text
from fedscaffold.torch._model.names import ModelState

_LOSS_CLASS = re.compile(r"(Loss|Criterion|CrossEntropy|CE)(\d\w*)?$")
# No tensor shows which of these classes a layer has.
_CLASS_SETTINGS = {
    "torch.nn.modules.activation": "activation",
    "transformers.activations": "activation",
    "torch.nn.modules.pooling": "pooling",
    "torch.nn.modules.padding": "padder",
}
# They change what a layer computes, and no tensor's shape. Dropout is each site's own choice.
_SETTINGS = frozenset({"scaling", "num_heads", "norm_first"})
# Only in a module without parts: another's `eps` or `stride` may be for its optimizer or its data.
_LEAF_SETTINGS = _SETTINGS.union(
    ("eps", "variance_epsilon", "negative_slope", "approximate"),
    ("stride", "padding", "padding_mode", "dilation", "kernel_size", "num_groups"),
)
_CONFIG_SETTINGS = ("num_attention_heads", "rope_parameters", "sliding_window")
_ADAPTER_SETTINGS = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora")


def of_site(state: ModelState, names: Iterable[str]) -> set[str]:
    """Those of `names` that hold a loss's weights or a metric's state, which follow a site's data.

    The model need not have them all: a loss without class weights has no such tensor.
    """
    # In a model that is frozen whole, nothing shows which parameters were trained.
    found, is_frozen = set(), not any(tensor.requires_grad for tensor in state.tensors.values())
    for name in names:
        tensor = state.tensors.get(name)
        if isinstance(tensor, torch.nn.Parameter) and (
            is_frozen or tensor.requires_grad or tensor.ndim > 1
        ):
            continue
        if is_loss_weight(name) or is_loss_or_metric(state.layers.get(prefix_of(name))):
            found.add(name)
    return found


def is_loss_or_metric(layer: Any) -> bool:
    if is_metric(layer) or isinstance(layer, _Loss):
        return True
    # A network may be named for the loss that it returns.
    is_named = _LOSS_CLASS.search(type(layer).__name__) is not None
    return is_named and not any(parameter.ndim > 1 for parameter in layer.parameters())


def is_metric(layer: Any) -> bool:
    torchmetrics = sys.modules.get("torchmetrics.metric")
    return isinstance(layer, getattr(torchmetrics, "Metric", ()))


def quantized(state: ModelState) -> dict[str, str]:
    """Maps each name in a quantized layer, with its constants and bias, to the layer's prefix."""
    prefixes = {
        prefix_of(name)
        for name, tensor in state.tensors.items()
        if not tensor.requires_grad
        and name.rpartition(".")[2] in ("weight", "qweight")
        and (hasattr(tensor, "quant_state") or (not tensor.is_floating_point() and tensor.ndim > 1))
    }
    return {
        name: prefix
        for name, tensor in (state.tensors.items() if prefixes else ())
        if (prefix := prefix_of(name.partition("weight.")[0])) in prefixes
        and not tensor.requires_grad
    }


def settings(state: ModelState) -> dict[str, str]:
    """What shapes the model and is in no tensor, so that sites must agree on it."""
    found: dict[str, object] = {}
    for prefix, layer in state.layers.items():
        attributes, wanted = vars(layer), _SETTINGS if layer._modules else _LEAF_SETTINGS
        if (names := wanted.intersection(attributes)) and not is_loss_or_metric(layer):
            for name in sorted(names):
                value = attributes[name]
                if isinstance(value, dict):  # by adapter
                    found |= {f"{prefix}{name}.{key}": each for key, each in value.items()}
                else:
                    found[prefix + name] = value
        if (kind := _CLASS_SETTINGS.get(type(layer).__module__)) and not layer._parameters:
            found[prefix + kind] = type(layer).__name__
        if isinstance(layer, torch.nn.Upsample):
            found[f"{prefix}mode"] = layer.mode, bool(layer.align_corners)
        if "config" in attributes and hasattr(type(layer), "from_pretrained"):
            config = attributes["config"]
            found |= {prefix + name: getattr(config, name, None) for name in _CONFIG_SETTINGS}
        adapters = attributes.get("peft_config")
        for adapter, config in adapters.items() if isinstance(adapters, dict) else ():
            found |= {f"{adapter}: {n}": getattr(config, n, None) for n in _ADAPTER_SETTINGS}
    return {name: text for name, value in found.items() if (text := setting_text(value))}


def new_in_base(state: ModelState, frozen: Iterable[str]) -> dict[str, str]:
    """The setting that lists what `from_pretrained` left random, which an adapter's file needs."""
    packed = quantized(state)
    parameters = {n: state.tensors[n] for n in frozen if n not in packed}
    new = [
        name
        for name, tensor in parameters.items()
        if isinstance(tensor, torch.nn.Parameter) and not hasattr(tensor, "_is_hf_initialized")
    ]
    was_loaded = any(hasattr(tensor, "_is_hf_initialized") for tensor in parameters.values())
    return {NEW_IN_BASE: ",".join(new)} if new and was_loaded else {}


def prefix_of(name: str) -> str:
    return name[: name.rfind(".") + 1]

"""Chooses the tensors of a network that a job corrects when its creator names none.

A correction is right only near the weights at which it was measured. A deep network's hidden
layers leave those within a round, and can collapse under it, so only the last layer gets one.
Adapters under a frozen head do best with one each.
The choice reads names and shapes alone, and so is the same for a module and for its file.
"""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from fedscaffold._contract.checks import listed
from fedscaffold._contract.options import JobOptions
from fedscaffold.errors import JobNotFound

Shapes = Mapping[str, Sequence[int]]

_HEAD = re.compile(r"(\w+_)?(heads?|classifiers?|cls)(\d+|_\w+)?")
# What peft and torch's parametrizations put between a layer and its tensors.
_INNER = re.compile(
    r"\.(base_layer|original_module|(parametrizations|modules_to_save|(lora|hada|lokr|ia3)_\w+)"
    r"\.[^.]+)(\.|$)"
)


@dataclass(frozen=True)
class _Layer:
    """A module that has a matrix or a kernel of its own."""

    path: list[str]
    names: list[str]
    outputs: int
    inputs: int
    is_convolution: bool
    has_bias: bool


def default_corrected(
    shapes: Shapes,
    trained: set[str],
    options: Mapping[str, Any],
    *,
    initial_variates: Collection[str] | None,
    existing: Callable[[], JobOptions] | None,
    confirm: Callable[[list[str]], Sequence[str]] = lambda patterns: patterns,
) -> Sequence[str] | None:
    """The job's option `corrected`, which is None for every tensor.

    Args:
        shapes: Of the model's parameters in its own order, also the frozen, tied and local ones.
        trained: The names of the job's trainable tensors, with their aliases.
        existing: Gives the options of the job that may be reopened, which keeps its choice.
        confirm: Has the last word on a choice that rests on the tensors' order.
    """
    if options.get("corrected") is not None or options.get("algorithm") == "fedavg":
        return options.get("corrected")
    if existing:
        with suppress(JobNotFound):
            return existing().corrected
    chosen = _last_layer(shapes, trained)
    # Variates for more than the last layer say that the rest is to be corrected too.
    is_wider = isinstance(initial_variates, Collection) and len(initial_variates) > len(chosen)
    return None if is_wider or chosen == trained else confirm(_patterns(chosen, trained))


def notice_of(patterns: Sequence[str]) -> str:
    return f"corrects only {listed(patterns)}, since correcting hidden layers can wreck a network"


def _last_layer(shapes: Shapes, trained: set[str]) -> set[str]:
    """The trained tensors that make the model's outputs, or what stands in for them."""
    names, layers = list(shapes), _layers(shapes)
    moving = [layer for layer in layers if trained.intersection(layer.names)]
    if len(layers) < 2 or not moving:
        return trained
    heads = [head for head in _heads(layers) if head in moving]
    places = [place for place, name in enumerate(names) if name in trained]
    parts = [names[places[0] : places[-1] + 1], *(head.names for head in heads)]
    if all(_is_mostly_frozen(part, shapes, trained) for part in parts):  # adapters alone
        return trained
    heads = heads or _heads(moving)
    chosen = {name for head in heads for name in head.names}
    if (last := layers[-1]) in heads:  # with a final norm
        later = names[names.index(last.names[-1]) :]
        chosen.update(name for name in later if tuple(shapes[name]) == (last.outputs,))
    scales = [name for name in names if "." not in name and math.prod(shapes[name]) == 1]
    return trained & chosen.union(scales)


def _is_mostly_frozen(names: list[str], shapes: Shapes, trained: set[str]) -> bool:
    sizes = {name: math.prod(shapes[name]) for name in names}
    return 2 * sum(sizes[name] for name in trained.intersection(names)) < sum(sizes.values())


def _layers(shapes: Shapes) -> list[_Layer]:
    modules = defaultdict(list)
    for name in shapes:
        modules[_INNER.sub(".", f".{name}").rpartition(".")[0].strip(".")].append(name)
    layers = []
    for path, names in modules.items():
        if matrices := [shapes[name] for name in names if len(shapes[name]) > 1]:
            outputs, inputs, *kernel = max(matrices, key=math.prod)
            biases = [tuple(shapes[name]) for name in names if name.endswith("bias")]
            if biases == [(inputs,)]:  # stored transposed
                outputs, inputs = inputs, outputs
            layers.append(
                _Layer(path.split("."), names, outputs, inputs, bool(kernel), bool(biases))
            )
    return layers


def _heads(layers: list[_Layer]) -> list[_Layer]:
    """The layers that make outputs. A model may define several, and may define them first."""
    last, later_inputs, ends = layers[-1], set[int](), []
    for layer in reversed(layers):
        if layer.outputs == 1 or layer.outputs not in later_inputs:
            ends.append(layer)
        later_inputs.add(layer.inputs)
    heads = [layer for layer in ends if _is_head(layer, last)]
    return [a for a in heads if not any(b is not a and _feeds(a, b) for b in heads)] or [last]


def _is_head(layer: _Layer, last: _Layer) -> bool:
    """Whether it is named as a head, or narrows beside or after `last`, in no numbered block."""
    for part in layer.path[:-1]:
        if part.isdigit():
            return False
        if _HEAD.fullmatch(part):
            return True
    is_near = layer.inputs == last.inputs or layer.outputs == last.outputs or _feeds(last, layer)
    narrows = layer.has_bias and layer.outputs < layer.inputs
    return bool(_HEAD.fullmatch(layer.path[-1])) or (is_near and narrows)


def _feeds(layer: _Layer, reader: _Layer) -> bool:
    if layer.outputs < 2:
        return False
    if layer.is_convolution and not reader.is_convolution:  # flattened
        return reader.inputs % layer.outputs == 0
    return reader.inputs == layer.outputs


def _patterns(chosen: set[str], trained: set[str]) -> list[str]:
    """The shortest patterns that match no other trained tensor, such as "head.*"."""

    def prefixes(name: str) -> list[str]:
        return list(accumulate(f"{part}." for part in name.split(".")[:-1]))

    taken = {prefix for name in trained - chosen for prefix in prefixes(name)}
    return sorted(
        {
            next(
                (f"{glob.escape(p)}*" for p in prefixes(name) if p not in taken), glob.escape(name)
            )
            for name in chosen
        }
    )

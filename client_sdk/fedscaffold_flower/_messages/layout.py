"""What Flower's messages do not say about a model: its tensors' names, order and kinds."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from fedscaffold._contract.arrays import describe as describe_arrays
from fedscaffold._contract.checks import listed, quoted, whole_number
from fedscaffold._contract.manifest import FLOATS, Array, Kinds, Tensors
from fedscaffold.errors import InvalidRequest, InvalidUpdate
from fedscaffold_flower._messages.contents import LAYOUT

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class MessageLayout(Kinds):
    names: Sequence[str]
    """Every weight, aliases included, in the order of a packed list."""
    trainable: Sequence[str]
    """In the order of their variates in a packed list."""
    uncorrected: Sequence[str] = ()
    """The trainable weights that have no variate."""

    @property
    def corrected(self) -> list[str]:
        uncorrected = set(self.uncorrected)
        return [name for name in self.trainable if name not in uncorrected]

    def list_weights(self, weights: Tensors) -> list[Array]:
        return [weights[name] for name in self.names]

    def list_variates(self, variates: Tensors) -> list[Array]:
        return [variates[name] for name in self.corrected]

    def unpack(self, arrays: Sequence[Array], *, variates: bool) -> tuple[Tensors, Tensors]:
        """Names the weights at the start of a list, and the variates that follow them."""
        count, trainable = len(self.names), self.corrected if variates else ()
        if len(arrays) != count + len(trainable):
            raise InvalidUpdate(
                f"it holds {len(arrays)} tensors, not {count} weights and {len(trainable)} variates"
            )
        weights = dict(zip(self.names, arrays[:count], strict=True))
        return weights, dict(zip(trainable, arrays[count:], strict=True))

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "MessageLayout":
        if LAYOUT not in config:
            raise InvalidRequest(
                "this message carries no correction: the server must run "
                "fedscaffold_flower.Scaffold with variates_on='service', "
                "or fedscaffold_flower.serverapp.Scaffold"
            )
        sent = json.loads(config[LAYOUT])
        if sent.keys() != cls.__dataclass_fields__.keys():
            raise InvalidRequest(
                "the Flower server runs another release of fedscaffold; install the same on both"
            )
        return cls(**sent)


def layout_of_model(model: "nn.Module", **patterns: Iterable[str]) -> tuple[MessageLayout, Tensors]:
    """The layout and weights that `fedscaffold.torch.create_job` would give a job."""
    from fedscaffold.torch._tooling import describe

    found = describe(model, **patterns)
    layout = MessageLayout(
        names=list(found.weights), trainable=found.trainable, **found.as_arguments()
    )
    return layout, dict(found.weights)


def layout_of_names(
    weights: Tensors,
    *,
    model: "nn.Module | None",
    local: Iterable[str],
    buffers: Iterable[str],
    frozen: Iterable[str],
    tied: Mapping[str, str] | None,
) -> tuple[MessageLayout, Tensors]:
    """The layout of named weights, and those of them that the job holds."""
    if model is None:
        if local:
            raise InvalidRequest("local needs the model; without one, leave those arrays out")
        manifest = describe_arrays(weights, buffers, frozen, tied or {})
        return MessageLayout(
            names=list(dict.fromkeys([*weights, *manifest.tied])),
            trainable=[spec.name for spec in manifest.trainable],
            **manifest.kinds.as_arguments(),
        ), weights
    if tied:
        raise InvalidRequest("the model says which tensors are tied; leave tied out")
    from fedscaffold.torch._tooling import named_tensors

    layout, _ = layout_of_model(model, local=local, buffers=buffers, frozen=frozen)
    plain_names = named_tensors(model)
    if list(weights) == list(model.state_dict()):  # these may carry a wrapper's prefix
        weights = dict(zip(plain_names, weights.values(), strict=True))
    missing = [name for name in layout.names if name not in weights]
    if odd := missing + [name for name in weights if name not in plain_names]:
        raise InvalidRequest(f"only one of initial_arrays and the model has tensor {listed(odd)}")
    return layout, {name: weights[name] for name in layout.names}


def layout_of_list(
    weights: Sequence[Array],
    variates: Sequence[Array],
    model: "nn.Module | None",
    trainable: Sequence[int] | None,
) -> MessageLayout:
    """Names an unnamed list after `model` if that fits it, and otherwise by position."""
    shapes = [variate.shape for variate in variates]
    if trainable is not None:
        if [weights[index].shape for index in trainable] != shapes:
            raise InvalidRequest(
                f"the weights at trainable={quoted(trainable)} do not have the shapes of the "
                f"control variates, {quoted(shapes)}"
            )
        return _by_position(weights, trainable)
    if model is not None:
        layout, tensors = layout_of_model(model)
        fits_weights = [t.shape for t in tensors.values()] == [w.shape for w in weights]
        if fits_weights and [tensors[name].shape for name in layout.trainable] == shapes:
            return layout
    # If matching shapes from the front and from the back picks the same weights, no others fit.
    candidates = [(index, w.shape) for index, w in enumerate(weights) if w.dtype in FLOATS]
    earliest = _first_match(candidates, shapes)
    if earliest != _first_match(candidates[::-1], shapes[::-1])[::-1]:
        raise InvalidRequest(
            "the control variates' shapes fit more than one choice of weights; "
            "pass the model, or trainable=[the indices of the weights that have a variate]"
        )
    return _by_position(weights, earliest)


def checked_indices(trainable: Iterable[int], weights: Sequence[Array]) -> list[int]:
    if isinstance(trainable, str) or not isinstance(trainable, Iterable):
        raise InvalidRequest(f"trainable must be a list of indices, not {quoted(trainable)}")
    indices = [whole_number(i, "an index in trainable", 0, len(weights) - 1) for i in trainable]
    if len(set(indices)) < len(indices):
        raise InvalidRequest(f"trainable repeats an index: {quoted(indices)}")
    for index in indices:
        if weights[index].dtype not in FLOATS:
            raise InvalidRequest(f"weight {index} is {weights[index].dtype}, so not trainable")
    return indices


def _by_position(weights: Sequence[Array], trainable: Sequence[int]) -> MessageLayout:
    return MessageLayout(
        names=list(map(str, range(len(weights)))),
        trainable=list(map(str, trainable)),
        buffers=[str(index) for index in sorted({*range(len(weights))}.difference(trainable))],
    )


def _first_match(
    candidates: Sequence[tuple[int, tuple[int, ...]]], shapes: Sequence[tuple[int, ...]]
) -> list[int]:
    remaining = iter(candidates)
    found: list[int] = []
    for shape in shapes:
        index = next((index for index, candidate in remaining if candidate == shape), None)
        if index is None:
            raise InvalidRequest(
                f"control variate {len(found)} has shape {shape}, which matches no remaining "
                "floating-point weight; the variates must follow the order of the weights"
            )
        found.append(index)
    return found

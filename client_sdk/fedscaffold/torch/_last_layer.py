"""Finds the layer that makes a network's scores, and collects what that layer is given."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, get_args

import torch

from fedscaffold._contract.checks import listed, quoted
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._names import named_tensors

LossName = Literal["cross_entropy", "binary_cross_entropy", "squared_error"]

_IGNORED_TARGET = -100  # as for PyTorch's own cross-entropy
_ADVICE = "give create_refit_job the layer that makes the scores"
_ANY_LOSS = set(get_args(LossName))
# What a model may do to its last layer's outputs, and the losses that then fit them rightly.
_ENDINGS: list[tuple[Callable[[torch.Tensor], torch.Tensor], Set[str]]] = [
    (lambda outputs: outputs, _ANY_LOSS),
    (torch.sigmoid, {"binary_cross_entropy"}),
    (lambda outputs: outputs.softmax(-1), {"cross_entropy"}),
    (lambda outputs: outputs.softmax(-1)[..., -1], {"cross_entropy"}),
    (lambda outputs: outputs.log_softmax(-1), {"cross_entropy"}),
]


def find_layer(model: torch.nn.Module, path: str | None) -> tuple[str, torch.nn.Linear]:
    names = {id(tensor): name for name, tensor in reversed(named_tensors(model).items())}
    linears = _linears_of(model)
    # Those with a stored weight, by the job's names.
    layers = {
        names[id(module.weight)].removesuffix("weight").removesuffix("."): module
        for module in linears.values()
        if id(module.weight) in names
    }
    wanted = path or next(reversed(linears), None)
    if wanted in linears and linears[wanted] not in layers.values():
        raise InvalidRequest(
            f"layer {quoted(wanted)} has a weight that is computed, as by weight_norm, or that is "
            "tied, so it cannot be refitted"
        )
    if not layers:
        raise InvalidRequest("the model has no Linear layer to refit")
    if path is not None and path not in layers:
        raise InvalidRequest(
            f"the model has no Linear layer {quoted(path)}; from the last back, it has "
            f"{listed([*layers][::-1])}"
        )
    path = [*layers][-1] if path is None else path
    if hasattr(layers[path], "weight_fake_quant"):
        raise InvalidRequest(
            f"layer {quoted(path)} is quantized to the range of its old weights; "
            "refit before you prepare the model for quantization"
        )
    return path, layers[path]


def names_of(path: str, linear: torch.nn.Linear) -> list[str]:
    own = ["weight"] if linear.bias is None else ["weight", "bias"]
    return [f"{path}.{name}".removeprefix(".") for name in own]


@torch.no_grad()
def inputs_of_layer(
    model: torch.nn.Module, linear: torch.nn.Linear, batches: Iterable[Any]
) -> tuple[torch.Tensor, torch.Tensor, Set[str]]:
    """A row of features and a row of targets for each example, on the CPU.

    The first batch runs once or twice more, to find the losses that suit the model.
    """
    losses: Set[str] | None = None
    seen: list[torch.Tensor] = []
    features: list[torch.Tensor] = []
    targets: list[torch.Tensor] = []
    modes = [(m, m.training) for m in model.modules()]
    try:
        model.eval()
        with linear.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            for batch in batches:
                labels = torch.as_tensor(_forward(model, batch)[1]).cpu()
                if len(seen) != 1:
                    raise InvalidRequest(
                        f"the model ran the layer {len(seen)} times for one batch, not once; "
                        f"{_ADVICE}, and refit a model that is not compiled"
                    )
                rows = seen.pop().to("cpu", torch.float32, copy=True)
                if labels.shape[: rows.ndim - 1] != rows.shape[:-1]:
                    raise InvalidRequest(
                        f"the layer's inputs have shape {tuple(rows.shape)}, which does not fit "
                        f"targets of shape {tuple(labels.shape)}"
                    )
                if losses is None:
                    losses = _losses_that_suit(model, linear, batch, rows.shape[:-1])
                    seen.clear()
                rows = rows.reshape(-1, linear.in_features)
                labels = labels.reshape(len(rows), -1)
                counted = labels.is_floating_point() | (labels[:, 0].long() != _IGNORED_TARGET)
                features.append(rows[counted])
                targets.append(labels[counted])
    finally:
        for module, training in modes:
            module.training = training
    if losses is None or not sum(map(len, features)):
        raise InvalidRequest("batches holds no example")
    return torch.cat(features), torch.cat(targets), losses


def _linears_of(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """By PyTorch's names."""
    return {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}


def _losses_that_suit(
    model: torch.nn.Module, linear: torch.nn.Linear, batch: Any, rows: torch.Size
) -> Set[str]:
    """By what the model makes of the layer's outputs. It refuses a layer that is not the last."""
    random = torch.Generator().manual_seed(0)
    outputs, others = torch.randn(2, *rows, linear.out_features, generator=random)
    returned, later_inputs = _run_with(outputs, model, linear, batch)
    endings = [_losses_of_ending(part, outputs) for part in returned]
    if len(endings) == 1 and endings[0]:
        return endings[0]
    other_returned, other_inputs = _run_with(others, model, linear, batch)
    for name, inputs in later_inputs.items():
        if not torch.equal(inputs, other_inputs.get(name, inputs)):
            raise InvalidRequest(
                f"the model runs layer {quoted(name)} after the one to be refitted; {_ADVICE}"
            )
    if returned and all(map(torch.equal, returned, other_returned)):
        raise InvalidRequest(f"the layer to be refitted has no part in the scores; {_ADVICE}")
    has_rival = any(
        not ending and part.shape == outputs.shape
        for ending, part in zip(endings, returned, strict=True)
    )
    if has_rival or (returned and not any(endings)):
        name = next(name for name, each in model.named_modules() if each is linear)
        warnings.warn(
            f"the refit fits the outputs of layer {quoted(name)} to the targets, but the model "
            "returns other scores; check the choice of layer, and the result on held-out data",
            stacklevel=1,
        )
    return next(filter(None, endings), _ANY_LOSS)


def _run_with(
    outputs: torch.Tensor, model: torch.nn.Module, linear: torch.nn.Linear, batch: Any
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """What the model returns if the layer gives `outputs`, and the later layers' inputs."""
    later_inputs: dict[str, torch.Tensor] = {}
    has_run: list[bool] = []

    def replace(layer: object, inputs: object, usual: torch.Tensor) -> torch.Tensor:
        has_run.append(True)
        return outputs.to(usual, copy=True)

    def note(name: str, layer: object, inputs: tuple[torch.Tensor, ...]) -> None:
        if has_run and inputs:
            later_inputs[name] = inputs[0].clone()

    with ExitStack() as hooks:
        hooks.enter_context(linear.register_forward_hook(replace))
        for name, each in _linears_of(model).items():
            hooks.enter_context(each.register_forward_pre_hook(partial(note, name)))
        result, _ = _forward(model, batch)
    if isinstance(result, Mapping):
        result = result["logits"] if "logits" in result else [*result.values()]
    parts = result if isinstance(result, tuple | list) else [result]
    return [part.float().cpu() for part in parts if torch.is_tensor(part)], later_inputs


def _losses_of_ending(returned: torch.Tensor, outputs: torch.Tensor) -> Set[str]:
    """To the precision of 16 bits, with the classes last or second. Empty if no ending fits."""
    layouts = [returned, returned.movedim(1, -1)] if returned.ndim > 2 else [returned]
    for ending, losses in _ENDINGS:
        wanted = ending(outputs).flatten()
        if len(wanted) == returned.numel() and any(
            torch.allclose(each.flatten(), wanted, rtol=0.02, atol=0.02) for each in layouts
        ):
            return losses
    return set()


def _forward(model: torch.nn.Module, batch: Any) -> tuple[Any, Any]:
    """The model's outputs and the batch's targets."""
    device = next(model.parameters()).device

    def moved(value: Any) -> Any:
        return value.to(device) if torch.is_tensor(value) else value

    if isinstance(batch, Mapping) and "labels" in batch:
        inputs = {name: moved(value) for name, value in batch.items() if name != "labels"}
        return model(**inputs), batch["labels"]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InvalidRequest("a batch must be (inputs, targets), or a dict with 'labels'")
    return model(*map(moved, batch[:-1])), batch[-1]

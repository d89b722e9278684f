"""Finds the layer that makes a network's scores, and collects what that layer is given."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from fedscaffold._contract.checks import listed, quoted
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._names import named_tensors

_IGNORED_TARGET = -100  # as for PyTorch's own cross-entropy
_ADVICE = "give create_refit_job the layer that makes the scores"


def find_layer(model: torch.nn.Module, path: str | None) -> tuple[str, torch.nn.Linear]:
    names = {id(tensor): name for name, tensor in reversed(named_tensors(model).items())}
    layers = {
        names[id(module.weight)].removesuffix("weight").removesuffix("."): module
        for module in model.modules()
        if isinstance(module, torch.nn.Linear) and id(module.weight) in names
    }
    linears = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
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
    return path, layers[path]


def names_of(path: str, linear: torch.nn.Linear) -> list[str]:
    own = ["weight"] if linear.bias is None else ["weight", "bias"]
    return [f"{path}.{name}".removeprefix(".") for name in own]


@torch.no_grad()
def inputs_of_layer(
    model: torch.nn.Module, linear: torch.nn.Linear, batches: Iterable[Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """A row of features and a row of targets for each example, on the CPU."""
    seen: list[torch.Tensor] = []
    features: list[torch.Tensor] = []
    targets: list[torch.Tensor] = []
    modes, device = [(m, m.training) for m in model.modules()], next(model.parameters()).device
    try:
        model.eval()
        with linear.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            for batch in batches:
                labels = torch.as_tensor(_forward(model, batch, device)[1]).cpu()
                if len(seen) != 1:
                    raise InvalidRequest(
                        f"the model ran the layer {len(seen)} times for one batch, not once; "
                        + _ADVICE
                    )
                rows = seen.pop().to("cpu", torch.float32, copy=True)
                if not features:
                    _check_makes_scores(model, linear, batch, device)
                    seen.clear()
                if labels.shape[: rows.ndim - 1] != rows.shape[:-1]:
                    raise InvalidRequest(
                        f"the layer's inputs have shape {tuple(rows.shape)}, which does not fit "
                        f"targets of shape {tuple(labels.shape)}"
                    )
                rows = rows.reshape(-1, linear.in_features)
                labels = labels.reshape(len(rows), -1)
                counted = labels.is_floating_point() | (labels[:, 0].long() != _IGNORED_TARGET)
                features.append(rows[counted])
                targets.append(labels[counted])
    finally:
        for module, training in modes:
            module.training = training
    if not sum(map(len, features)):
        raise InvalidRequest("batches holds no example")
    return torch.cat(features), torch.cat(targets)


def _check_makes_scores(
    model: torch.nn.Module, linear: torch.nn.Linear, batch: Any, device: torch.device
) -> None:
    """Has the layer give NaN to see where its outputs go, and then numbers to see what changes."""
    names = {m: name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    given: list[torch.Tensor] = []

    def scores_with(largest: float) -> Any:
        def give(_: object, inputs: object, usual: torch.Tensor) -> torch.Tensor:
            values = largest * torch.arange(usual.numel()).cos()
            given.append(values.view(usual.shape))
            return given[-1].to(usual, copy=True)

        with linear.register_forward_hook(give):
            outputs, _ = _forward(model, batch, device)
        return outputs.get("logits") if isinstance(outputs, Mapping) else outputs

    def refuse_if_fed(layer: torch.nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        if given and any(each.isnan().any() for each in inputs):
            raise InvalidRequest(
                f"the model runs layer {quoted(names[layer])} after the one to be refitted; "
                + _ADVICE
            )

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(refuse_if_fed))
        scores = scores_with(torch.nan)
    if not (torch.is_tensor(scores) and scores.is_floating_point()):
        return
    if not scores.isnan().any():
        raise InvalidRequest(f"the layer to be refitted has no part in the scores; {_ADVICE}")
    if not _are_scores_of(scores_with(2.0), given[-1]):
        warnings.warn(
            "the model scales or adds to its last layer's outputs, but the refit fits those "
            "outputs alone to the targets; check the result on held-out data",
            stacklevel=1,
        )


def _are_scores_of(scores: torch.Tensor, outputs: torch.Tensor) -> bool:
    """In any order, and to the precision of 16 bits."""
    found = scores.float().cpu().flatten().sort().values
    return len(found) == outputs.numel() and any(
        torch.allclose(found, each.flatten().sort().values, rtol=0.02, atol=0.02)
        for each in (outputs, outputs.sigmoid(), outputs.softmax(-1), outputs.log_softmax(-1))
    )


def _forward(model: torch.nn.Module, batch: Any, device: torch.device) -> tuple[Any, Any]:
    """The model's outputs and the batch's targets."""

    def moved(value: Any) -> Any:
        return value.to(device) if torch.is_tensor(value) else value

    if isinstance(batch, Mapping) and "labels" in batch:
        inputs = {name: moved(value) for name, value in batch.items() if name != "labels"}
        return model(**inputs), batch["labels"]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InvalidRequest("a batch must be (inputs, targets), or a dict with 'labels'")
    return model(*map(moved, batch[:-1])), batch[-1]

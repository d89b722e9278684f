"""Finds the layer that makes a network's scores, and collects what that layer is given."""

from collections.abc import Iterable, Set
from typing import Any

import torch

from fedscaffold._contract.checks import listed, quoted
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._model.names import first_names
from fedscaffold.torch._refit.probe import (
    ADVICE,
    IGNORED_TARGET,
    Batch,
    losses_that_suit,
    next_labels,
    predicts_next,
)


def find_layer(model: torch.nn.Module, path: str | None) -> tuple[str, torch.nn.Linear]:
    names = first_names(model)
    linears = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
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
) -> tuple[torch.Tensor, torch.Tensor, Set[str], int]:
    """A row of features and a row of targets for each example, on the CPU, and the examples' hash.

    The first batch runs a few more times, to find the losses that suit the model.
    """
    losses: Set[str] | None = None
    rows_hash = 0
    seen: list[torch.Tensor] = []
    features: list[torch.Tensor] = []
    targets: list[torch.Tensor] = []
    modes = [(m, m.training) for _, m in model.named_modules(remove_duplicate=False)]
    # On several devices, each would run the layer on a part of the batch.
    spread = [(m, m.device_ids) for m in model.modules() if isinstance(m, torch.nn.DataParallel)]
    try:
        model.eval()
        for parallel, devices in spread:
            parallel.device_ids = devices[:1]
        with linear.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            for given in batches:
                batch = Batch(given, next(model.parameters()).device)
                model(*batch.args, **batch.kwargs)
                labels = batch.labels
                if len(seen) != 1:
                    raise InvalidRequest(
                        f"the model ran the layer {len(seen)} times for one batch, not once; "
                        f"{ADVICE}, and refit a model that is not compiled"
                    )
                rows = seen.pop().to("cpu", torch.float32, copy=True)
                if labels.shape[: rows.ndim - 1] != rows.shape[:-1]:
                    raise InvalidRequest(
                        f"the layer's inputs have shape {tuple(rows.shape)}, which does not fit "
                        f"targets of shape {tuple(labels.shape)}"
                    )
                rows_hash += batch.rows_hash()
                if not labels.is_floating_point() and (labels.long() == IGNORED_TARGET).all():
                    continue  # it would show nothing of the model's own loss
                if losses is None:
                    losses = losses_that_suit(model, linear, batch, rows.shape[:-1])
                    shifts = predicts_next(model, linear, batch, rows.shape[:-1])
                    seen.clear()
                rows = rows.reshape(-1, linear.in_features)
                labels = (next_labels(labels) if shifts else labels).reshape(len(rows), -1)
                counted = labels.is_floating_point() | (labels[:, 0].long() != IGNORED_TARGET)
                features.append(rows[counted])
                targets.append(labels[counted])
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)  # which may undo work of its own, as LoRA's merging
        for parallel, devices in spread:
            parallel.device_ids = devices
    if losses is None or not sum(map(len, features)):
        raise InvalidRequest("batches holds no example")
    return torch.cat(features), torch.cat(targets), losses, rows_hash

"""Trains a new last layer on a frozen body: a convex problem, on which SCAFFOLD is exact.

The sites train on features that are whitened by the pooled mean and covariance, so that one step
size suits every model. They fold the whitening back before each upload, so the job always holds a
model that loads as it is. Only its variates are in whitened coordinates.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import Evaluation, Totals
from fedscaffold._coordinator.coordinator import Coordinator
from fedscaffold._coordinator.job import Job
from fedscaffold._site.client import Client, manifest_of_client
from fedscaffold._site.round import Round
from fedscaffold.errors import InvalidOption, InvalidRequest
from fedscaffold.torch._arrays import to_array, to_tensor
from fedscaffold.torch._last_layer import LossName, find_layer, inputs_of_layer, names_of
from fedscaffold.torch._loading import load
from fedscaffold.torch._model import describe

_CONFIG_KEY = "fedscaffold.refit"
_DEFAULTS = {"rounds": 40, "server_momentum": 0.7, "weighting": "examples"}
_STEPS, _BATCH = 20, 512
_MOST_FEATURES = 2048


@dataclass(frozen=True)
class _Loss:
    predict: Callable[[torch.Tensor], torch.Tensor]
    """From the layer's outputs. The loss's gradient there is the prediction less the target."""
    curvature: float
    """A bound on its second derivative."""


_LOSSES = {
    "cross_entropy": _Loss(lambda outputs: outputs.softmax(1), 0.5),
    "binary_cross_entropy": _Loss(torch.sigmoid, 0.25),
    "squared_error": _Loss(lambda outputs: outputs, 1.0),
}


def create_refit_job(
    coordinator: Coordinator,
    name: str,
    model: torch.nn.Module,
    *,
    layer: str | None = None,
    loss: LossName = "cross_entropy",
    local: Iterable[str] = (),
    **options: Any,
) -> Job:
    """Starts a job that keeps `model` as it is, and trains its last layer again from zero.

    Sites join it with `refit`. `options` are those of `Coordinator.create_job`. Set
    `min_clients` to the number of sites.

    Args:
        layer: The name of the `Linear` module that gives the scores. By default, the last one.
        local: Glob patterns of the tensors that stay on each site.
    """
    if loss not in _LOSSES:
        raise InvalidOption(f"loss must be one of {listed(_LOSSES)}, not {quoted(loss)}")
    path, linear = find_layer(model, layer)
    found, names = describe(model, local=local), names_of(path, linear)
    if fixed := {"frozen", "tied", "sums"} & options.keys():
        raise InvalidOption(f"a refit job sets {listed(sorted(fixed))} itself")
    if options.get("server_optimizer", "sgd") != "sgd":  # which has its own momentum
        options.setdefault("server_momentum", 0)
    if any(n not in found.weights or n in found.tied or n in found.tied.values() for n in names):
        raise InvalidRequest(
            f"the weight {quoted(names[0])} is tied or local, so its layer cannot be refitted"
        )
    if loss == "cross_entropy" and linear.out_features == 1:
        raise InvalidOption(
            f"layer {quoted(path)} has one output; give loss='binary_cross_entropy' or "
            "'squared_error'"
        )
    if (features := linear.in_features) > _MOST_FEATURES:
        raise InvalidRequest(
            f"layer {quoted(path)} has {features} inputs, and refitting takes {_MOST_FEATURES}"
        )
    if not (options.get("min_clients") or options.get("manual")):
        warnings.warn(
            "set min_clients to the number of sites: a refit takes seconds, and the new layer "
            "knows nothing of a site that joins after it",
            stacklevel=2,
        )
    config = {**options.pop("config", {}), _CONFIG_KEY: {"layer": path, "loss": loss}}
    return coordinator.create_job(
        name,
        found.weights | {n: np.zeros_like(found.weights[n]) for n in names},
        frozen=[n for n in found.weights if n not in names],
        tied=found.tied,
        local=found.local,
        sums={"feature_sum": (features,), "gram": (features, features)},
        config=config,
        **{**_DEFAULTS, **options},
    )


def refit(
    client: Client,
    model: torch.nn.Module,
    batches: Iterable[Any],
    *,
    evaluate: Callable[[Tensors], Evaluation | None] | None = None,
) -> None:
    """A site's whole part in a job from `create_refit_job`. It leaves the result in `model`.

    Args:
        batches: One pass over the site's data: pairs of inputs and targets, or dicts with "labels".
        evaluate: As for `Client.rounds`.
    """
    _refuse_private(model, batches)
    path = _layer_of_job(client)
    _, linear = find_layer(model, path)
    names, local = names_of(path, linear), manifest_of_client(client).local
    load(model, client.weights(), local=local)
    features, targets, losses = inputs_of_layer(model, linear, batches)
    total = torch.zeros(features.shape[1], dtype=torch.float64)
    gram = total.outer(total)
    for rows in torch.split(features, 4096):
        wide = rows.double()
        gram, total = gram.addmm_(wide.T, wide), total + wide.sum(0)
    client.submit_sums({"feature_sum": total, "gram": gram}, examples=len(features))
    problem = _WhitenedProblem(features, targets, client.totals(), has_bias=len(names) == 2)
    del features
    for round in client.rounds(evaluate=evaluate):
        if (loss := round.config[_CONFIG_KEY]["loss"]) not in losses:
            raise InvalidRequest(
                f"the model's last step, after the layer, suits loss={listed(losses)}; "
                f"give create_refit_job that in place of {quoted(loss)}"
            )
        problem.train(round, names)
    load(model, client.weights(), local=local)


class _WhitenedProblem:
    """A layer is one matrix here, whose last column is the bias if there is one."""

    def __init__(
        self, features: torch.Tensor, targets: torch.Tensor, totals: Totals, *, has_bias: bool
    ) -> None:
        count, size = totals.examples, features.shape[1]
        mean = torch.tensor(totals.sums["feature_sum"]) / count * has_bias
        covariance = torch.tensor(totals.sums["gram"]) / count - mean.outer(mean)
        whiten = _whitening(covariance, count)
        self._fold = torch.eye(size + has_bias, dtype=torch.float64)
        self._fold[:size, :size] = whiten
        self._fold[:size, size:] = (-whiten @ mean)[:, None]
        self._unfold = self._fold.inverse()
        self._inputs, self._targets = torch.ones(len(features), size + has_bias), targets
        for start in range(0, len(features), 4096):
            rows = slice(start, start + 4096)
            self._inputs[rows, :size] = (features[rows] - mean) @ whiten.T
        moments = self._inputs.T @ self._inputs / len(features)
        self._largest_moment = max(float(torch.linalg.eigvalsh(moments.double())[-1]), 1.0)

    def train(self, round: Round, names: list[str]) -> None:
        def joined(tensors: Tensors) -> torch.Tensor:
            return torch.column_stack([to_tensor(tensors[name]).double() for name in names])

        def parted(matrix: torch.Tensor) -> dict[str, torch.Tensor]:
            parts = [matrix[:, :-1], matrix[:, -1]] if len(names) == 2 else [matrix]
            return dict(zip(names, parts, strict=True))

        name = round.config[_CONFIG_KEY]["loss"]
        loss, x = _LOSSES[name], joined(round.weights)
        start = (x @ self._unfold).float()
        self._check_targets(name, len(x))
        rate = 0.5 / (loss.curvature * self._largest_moment)
        if round.total and len(self._inputs) > _BATCH:  # so that the batches' noise dies down
            rate *= (1 + math.cos(math.pi * max(round.number - 1, 0) / round.total)) / 2
        y, correction, total = start.clone(), joined(round.correction).float(), 0 * start
        random = torch.Generator().manual_seed(round.number)
        for _ in range(_STEPS):
            gradient = self._gradient(y, loss, random)
            total += gradient
            y -= rate * (gradient + correction)
        moved = parted(x + (y - start).double() @ self._fold)
        round.submit(
            {n: to_array(t.to(to_tensor(round.weights[n]).dtype)) for n, t in moved.items()},
            variate=parted(total / _STEPS),
            examples=len(self._inputs),
        )

    def _gradient(self, layer: torch.Tensor, loss: _Loss, random: torch.Generator) -> torch.Tensor:
        inputs, targets = self._inputs, self._targets
        if len(inputs) > _BATCH:
            rows = torch.randint(len(inputs), (_BATCH,), generator=random)
            inputs, targets = inputs[rows], targets[rows]
        errors = loss.predict(inputs @ layer.T)
        if targets.numel() == errors.numel():
            errors -= targets.view_as(errors).float()
        else:
            errors[torch.arange(len(errors)), targets.view(-1).long()] -= 1
        return errors.T @ inputs / len(inputs)

    def _check_targets(self, loss: str, outputs: int) -> None:
        targets = self._targets
        if targets.shape[1] == outputs:
            fits = loss == "squared_error" or bool(((targets >= 0) & (targets <= 1)).all())
            wanted = "targets from 0 to 1"
        elif loss == "cross_entropy" and targets.shape[1] == 1:
            fits = bool(((targets >= 0) & (targets < outputs) & (targets == targets.long())).all())
            wanted = f"class numbers from 0 to {outputs - 1}"
        else:
            fits, wanted = False, f"{outputs} targets in each row, not {targets.shape[1]}"
        if not fits:
            raise InvalidRequest(f"refitting with {loss} needs {wanted}")


def _whitening(covariance: torch.Tensor, count: int) -> torch.Tensor:
    # A few features may dwarf the rest, as in transformers. Those are first cut down to size.
    own = covariance.diagonal().clamp(min=0)
    usual = float(own[own >= 1e-12 * own.max()].median()) or 1.0
    scales = own.clamp(min=usual).rsqrt()
    variances, axes = torch.linalg.eigh(covariance * scales.outer(scales))
    # With few rows for each feature, the smallest variances are mostly noise.
    floor = float(variances.clamp_(min=0).mean()) * (len(own) / count + 1e-6) or 1.0
    # Back along the axes, so that it does not depend on which ones a site's eigh happens to give.
    whitening: torch.Tensor = axes * (variances + floor).rsqrt() @ axes.T * scales
    return whitening


def _refuse_private(model: torch.nn.Module, batches: Iterable[Any]) -> None:
    kinds = [*type(batches).__mro__, *(type(module) for module in model.modules())]
    hooked = any(hasattr(parameter, "grad_sample") for parameter in model.parameters())
    if hooked or any(kind.__module__.startswith(("opacus.grad", "opacus.data")) for kind in kinds):
        raise InvalidRequest(
            "this site trains with Opacus, and DP-SGD would cover neither the sums of its features "
            "nor the refitted layer; leave the site out of the refit"
        )


def _layer_of_job(client: Client) -> str:
    trained = [spec.name for spec in manifest_of_client(client).trainable]
    weights = [name for name in trained if f".{name}".endswith(".weight")]
    if len(weights) != 1 or len(trained) > 2:
        raise InvalidRequest(f"job {client.job!r} was not made by create_refit_job")
    return weights[0].removesuffix("weight").removesuffix(".")

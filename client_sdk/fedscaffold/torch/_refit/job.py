"""Trains a new last layer on a frozen body: a convex problem, which the sites solve exactly."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fedscaffold._contract.checks import listed, quoted, real_number
from fedscaffold._contract.manifest import Tensors, setting_differences, summarised
from fedscaffold._contract.records import Evaluation
from fedscaffold._coordinator.coordinator import Coordinator
from fedscaffold._coordinator.job import Job
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.evaluator import Evaluate, Evaluator
from fedscaffold._site.quasi_newton import JOB_OPTIONS, MOST_ROUNDS, QuasiNewton
from fedscaffold._site.round import Round
from fedscaffold._site.summed_rows import rounds_in_totals
from fedscaffold.errors import InvalidOption, InvalidRequest, WrongState
from fedscaffold.torch._arrays import to_array, to_tensor
from fedscaffold.torch._model import roles
from fedscaffold.torch._model.description import describe, hold_base
from fedscaffold.torch._model.loading import load
from fedscaffold.torch._model.names import ModelState, matching, named_tensors
from fedscaffold.torch._refit.last_layer import find_layer, inputs_of_layer, names_of
from fedscaffold.torch._refit.objective import LOSSES, LayerObjective
from fedscaffold.torch._refit.probe import LossName
from fedscaffold.torch._refit.rare_rows import join_without_rare_rows, sum_shapes

_CONFIG_KEY = "fedscaffold.refit"
# Each site gives its gradient as its variate, so that `c` is the pooled gradient.
_CHOSEN = {"algorithm": "scaffold", "fixed_members": True, "weighting": "examples", **JOB_OPTIONS}
# These would change the step that the sites agree on, or the gradient that they read.
_REFUSED = {
    *_CHOSEN,
    *(
        "frozen",
        "tied",
        "buffers",
        "sums",
        "settings",
        "initial_variates",
        "corrected",
        "warm_start",
    ),
    *("server_optimizer", "server_learning_rate", "server_momentum"),
    *("download_compression", "max_variate_norm"),
}
_MOST_FEATURES = 2048
_LEAST_LIKENESS = 0.5


def create_refit_job(
    coordinator: Coordinator,
    name: str,
    model: torch.nn.Module,
    *,
    layer: str | None = None,
    loss: LossName = "cross_entropy",
    penalty: float = 1.0,
    local: Iterable[str] = (),
    **options: Any,
) -> Job:
    """Starts a job that keeps `model` as it is, and trains its last layer again from zero.

    Sites join it with `refit`. `options` are those of `Coordinator.create_job`. It needs
    the sites' names in `sites`, or their number in `min_clients`.

    Args:
        layer: The name of the `Linear` module that gives the scores. By default, the last one.
        penalty: On the squared weights: `1 / C` of `LogisticRegression`, or `alpha` of `Ridge`.
        local: Glob patterns of the tensors that stay on each site.
    """
    if loss not in LOSSES:
        raise InvalidOption(f"loss must be one of {listed(LOSSES)}, not {quoted(loss)}")
    path, linear = find_layer(model, layer)
    found, names = describe(model, local=local), names_of(path, linear)
    if not 0 <= (penalty := real_number(penalty, "penalty", InvalidOption)) < math.inf:
        raise InvalidOption(f"penalty must be a finite number of at least 0, not {penalty}")
    if fixed := _REFUSED & options.keys():
        raise InvalidOption(f"a refit job sets {listed(sorted(fixed))} itself")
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
    config = {**options.pop("config", {}), _CONFIG_KEY: {"loss": loss, "penalty": penalty}}
    return coordinator.create_job(
        name,
        found.weights | {n: np.zeros_like(found.weights[n]) for n in names},
        frozen=[n for n in found.weights if n not in names],
        tied=found.tied,
        local=found.local,
        settings=found.settings,
        sums=sum_shapes(linear),
        config=config,
        **{"rounds": MOST_ROUNDS, **options, **_CHOSEN},
    )


def refit(
    client: Client,
    model: torch.nn.Module,
    batches: Iterable[Any],
    *,
    evaluate: Evaluate | None = None,
) -> None:
    """A site's whole part in a job from `create_refit_job`. It leaves the result in `model`.

    Args:
        batches: One pass over the site's data: pairs of inputs and targets, or dicts with "labels".
        evaluate: As for `Client.rounds`.
    """
    _refuse_private(model, batches)
    path = _layer_of_job(client)
    _, linear = find_layer(model, path)
    names, local = names_of(path, linear), parts_of(client).calls.manifest.local
    if parts_of(client).sum_shapes.keys() != sum_shapes(linear).keys():
        raise _cannot_go_on(client.job, "counts, since an older fedscaffold created it")
    settings = parts_of(client).calls.manifest.settings
    if problems := setting_differences(settings, roles.settings(ModelState(model))):
        raise InvalidRequest(f"the model does not match the job: {summarised(problems)}")
    hold_base(client, model)
    _load_body(model, client.weights(), names, local)
    features, targets, losses, rows_hash = inputs_of_layer(model, linear, batches)
    totals = join_without_rare_rows(client, features, targets, linear.out_features, rows_hash)
    search = None

    def evaluate_refit(weights: Tensors) -> Evaluation | None:
        # The local tensors are the first job's, not this one's.
        with Evaluator(local=local).running():
            return evaluate(weights) if evaluate else None

    for round in rounds_in_totals(client, totals, evaluate and evaluate_refit):
        if search is None:
            loss, penalty = _loss_and_penalty(client.job, round)
            if loss not in losses:
                raise InvalidRequest(
                    f"the model's last step, after the layer, suits loss={listed(losses)}; "
                    f"give create_refit_job that in place of {quoted(loss)}"
                )
            search = _Search(
                LayerObjective(features, targets, totals, linear, loss=loss, penalty=penalty), names
            )
        search.answer(round, len(features))
    load(model, client.weights(), local=local)
    if search is not None and not search.has_converged:
        warnings.warn(
            f"job {client.job!r} ended before its layer had converged; give it more rounds, "
            "and call refit again at every site",
            stacklevel=2,
        )


def _load_body(
    model: torch.nn.Module, weights: Tensors, layer: list[str], local: Sequence[str]
) -> None:
    """Refuses a network that shows that it has not been trained, if it has local tensors."""
    tensors = {name: tensor.detach() for name, tensor in named_tensors(model).items()}
    if own := sorted(matching(tensors, local)):
        # A new normalisation layer is all ones and zeros, and a new matrix is unlike the job's.
        is_blank = all(not tensors[name].any() or (tensors[name] == 1).all() for name in own)
        likeness = [
            float(torch.cosine_similarity(tensor.cpu().float().flatten(), theirs.flatten(), 0))
            for name, tensor in tensors.items()
            if name in weights and name not in layer and tensor.ndim > 1
            if (theirs := to_tensor(weights[name]).float()).shape == tensor.shape and theirs.any()
        ]
        if is_blank or (likeness and np.median(likeness) < _LEAST_LIKENESS):
            raise InvalidRequest(
                f"the job lacks the local tensors {listed(own)}, and this network is not the one "
                "that the site trained; pass that one, or restore it first with "
                "fedscaffold.torch.load(model, client.weights(), state_dir=...)"
            )
    load(model, weights, local=local)


class _Search(QuasiNewton):
    """The search, with the layer as one matrix and the gradients as variates."""

    def __init__(self, objective: LayerObjective, names: list[str]) -> None:
        super().__init__(objective)
        self._objective, self._names = objective, names
        self._variate = torch.zeros((), device="cpu")

    def answer(self, round: Round, examples: int) -> None:
        correction = self._joined(round.correction)
        gradient = None if round.number == 1 else correction.double() + self._variate
        if (point := self.propose(round, self._joined(round.weights), gradient)) is not None:
            self._variate = self._objective.own_gradient(point).to(correction.dtype)
            round.submit(
                self._parted(point), variate=self._parted(self._variate), examples=examples
            )

    def _joined(self, tensors: Tensors) -> torch.Tensor:
        return torch.column_stack([to_tensor(tensors[name]) for name in self._names])

    def _parted(self, matrix: torch.Tensor) -> Tensors:
        parts = [matrix[:, :-1], matrix[:, -1]] if len(self._names) == 2 else [matrix]
        return dict(zip(self._names, map(to_array, parts), strict=True))


def _loss_and_penalty(job: str, round: Round) -> tuple[str, float]:
    match round.config.get(_CONFIG_KEY):
        case {"loss": loss, "penalty": penalty}:
            return loss, penalty
    raise _cannot_go_on(job, "penalty, since its config was replaced")


def _cannot_go_on(job: str, lack: str) -> WrongState:
    return WrongState(
        f"job {job!r} has no {lack}; load its weights into the model, and if it had not finished, "
        "give that to create_refit_job"
    )


def _refuse_private(model: torch.nn.Module, batches: Iterable[Any]) -> None:
    kinds = [*type(batches).__mro__, *(type(module) for module in model.modules())]
    hooked = any(hasattr(parameter, "grad_sample") for parameter in model.parameters())
    if hooked or any(kind.__module__.startswith(("opacus.grad", "opacus.data")) for kind in kinds):
        raise InvalidRequest(
            "this site trains with Opacus, and DP-SGD would cover neither the sums of its features "
            "nor the refitted layer; leave the site out of the refit"
        )


def _layer_of_job(client: Client) -> str:
    trained = [spec.name for spec in parts_of(client).calls.manifest.trainable]
    weights = [name for name in trained if f".{name}".endswith(".weight")]
    if len(weights) != 1 or len(trained) > 2:
        raise InvalidRequest(f"job {client.job!r} was not made by create_refit_job")
    return weights[0].removesuffix("weight").removesuffix(".")

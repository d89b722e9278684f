"""Runs a model with made-up outputs of one layer, to learn what the model does with them."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Set
from typing import Any, Literal, get_args

import torch
from xxhash import xxh3_64_intdigest

from fedscaffold._contract.checks import quoted
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import to_array

LossName = Literal["cross_entropy", "binary_cross_entropy", "squared_error"]

IGNORED_TARGET = -100  # as for PyTorch's own cross-entropy
ADVICE = "give create_refit_job the layer that makes the scores"
# What a model may do to its last layer's outputs, and the losses that then fit them rightly.
_ENDINGS: list[tuple[Callable[[torch.Tensor], torch.Tensor], Set[str]]] = [
    (lambda outputs: outputs, set(get_args(LossName))),
    (torch.sigmoid, {"binary_cross_entropy"}),
    (lambda outputs: outputs.softmax(-1), {"cross_entropy"}),
    (lambda outputs: outputs.softmax(-1)[..., -1], {"cross_entropy"}),
    (lambda outputs: outputs.log_softmax(-1), {"cross_entropy"}),
]


class Batch:
    """A model's arguments, on its device, and the targets, on the CPU."""

    def __init__(self, given: Any, device: torch.device) -> None:
        def moved(value: Any) -> Any:
            return value.to(device) if torch.is_tensor(value) else value

        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        if isinstance(given, Mapping) and "labels" in given:
            self.kwargs = {name: moved(value) for name, value in given.items()}
            labels = self.kwargs.pop("labels")
        elif isinstance(given, tuple | list) and len(given) >= 2:
            *self.args, labels = map(moved, given)
        else:
            raise InvalidRequest("a batch must be (inputs, targets), or a dict with 'labels'")
        self.labels = torch.as_tensor(labels, device="cpu")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if torch.is_tensor(each)]

    def rows_hash(self) -> int:
        """The sum of its examples' hashes, so that shuffling and padding do not change it."""
        count, mask = len(self.labels), self.kwargs.get("attention_mask")
        labels = self.labels
        if not labels.is_floating_point():
            labels = labels.long() - IGNORED_TARGET
        hashes = [0] * count
        for tensor in (*self.tensors, labels):
            if tensor.shape[:1] != (count,) or tensor.layout != torch.strided:
                continue
            if torch.is_tensor(mask) and mask.shape == tensor.shape:
                tensor = tensor * mask.to(tensor)
            for number, row in enumerate(to_array(tensor).reshape(count, -1)):
                hashes[number] = xxh3_64_intdigest(row.tobytes().strip(b"\0"), hashes[number])
        return sum(hashes)


def losses_that_suit(
    model: torch.nn.Module, linear: torch.nn.Linear, batch: Batch, rows: torch.Size
) -> Set[str]:
    """The losses that suit what the model does with the outputs. The layer must be the last."""
    name = quoted(next(name for name, each in model.named_modules() if each is linear))
    random = torch.Generator().manual_seed(0)
    outputs, others = torch.randn(2, *rows, linear.out_features, generator=random, device="cpu")
    first, again, second = (
        _scores_in(_run(model, linear, batch, each)) for each in (outputs, outputs, others)
    )
    endings, has_rival = [], False
    for scores, repeated, changed in zip(first, again, second, strict=True):
        if ending := _losses_of_ending(scores, outputs):
            endings.append(ending)
        elif _distance(scores, changed) > 10 * _distance(scores, repeated):  # not just at random
            raise InvalidRequest(
                f"the model computes other scores from the outputs of layer {name}, and a refit "
                f"needs a Linear module that comes last; {ADVICE}, or return those as 'logits'"
            )
        else:
            has_rival |= scores.shape == outputs.shape
    if not endings:
        raise InvalidRequest(f"layer {name} has no part in the scores; {ADVICE}")
    if has_rival:
        warnings.warn(
            f"the refit fits the outputs of layer {name} to the targets, but the model also "
            "returns other scores of their shape; check the choice of layer",
            stacklevel=1,
        )
    return endings[0]


def predicts_next(
    model: torch.nn.Module, linear: torch.nn.Linear, batch: Batch, rows: torch.Size
) -> bool:
    """Whether each position's scores are for the next label, as in a causal language model.

    The model's own loss decides: it is low only for outputs that are right in its eyes.
    """
    labels = batch.labels
    are_classes = linear.out_features > 1 and not labels.is_floating_point()
    if len(rows) < 2 or labels.shape != rows or not are_classes:
        return False

    def own_loss(predicted: torch.Tensor) -> float | None:
        outputs = torch.zeros(*rows, linear.out_features, device="cpu")
        outputs.scatter_(-1, (predicted.long() % linear.out_features)[..., None], 20)
        result = _run(model, linear, batch, outputs, labels=labels.to(linear.weight.device))
        loss = result[0] if isinstance(result, tuple | list) else result
        loss = loss.get("loss") if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
        return float(loss) if torch.is_tensor(loss) and loss.numel() == 1 else None

    if batch.kwargs and _takes_labels(model) and (wrong := own_loss(labels + 1)) is not None:
        as_given, shifted = own_loss(labels) or 0, own_loss(next_labels(labels)) or 0
        if min(as_given, shifted) > max(wrong, own_loss(next_labels(labels) + 1) or 0) / 2:
            raise InvalidRequest(
                "the model's own loss matches its scores neither with the labels as given nor with "
                "the next ones; give batches as (inputs, targets), with a target for each position"
            )
        return shifted < as_given
    counted = labels != IGNORED_TARGET
    copies = (each.cpu()[counted] for each in batch.tensors if each.shape == rows)
    if any(len(torch.unique(each)) > 2 and (each == labels[counted]).all() for each in copies):
        raise InvalidRequest(
            "the targets are the inputs, so the layer would learn to repeat them, and the model "
            "has no loss of its own to say otherwise; give each position the next token as target"
        )
    return False


def next_labels(labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(labels[..., 1:].long(), (0, 1), value=IGNORED_TARGET)


def _takes_labels(model: torch.nn.Module) -> bool:
    """Whether `forward` takes labels. A wrapper passes on anything, so its child decides."""
    parameters = inspect.signature(model.forward).parameters
    is_wrapper = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "labels" in parameters or (is_wrapper and any(map(_takes_labels, model.children())))


def _run(
    model: torch.nn.Module,
    linear: torch.nn.Linear,
    batch: Batch,
    outputs: torch.Tensor,
    **more: Any,
) -> Any:
    """What the model returns if the layer gives `outputs`."""
    with (
        linear.register_forward_hook(lambda _, inputs, usual: outputs.to(usual, copy=True)),
        linear.register_forward_pre_hook(lambda *_: None),  # a compiled model notices only this
    ):
        return model(*batch.args, **batch.kwargs, **more)


def _scores_in(result: Any) -> list[torch.Tensor]:
    """Its "logits", or else all its floating-point tensors."""
    if torch.is_tensor(result):
        return [result.float().cpu()] if result.is_floating_point() else []
    if isinstance(result, tuple | list) and not hasattr(result, "logits"):
        return [scores for part in result for scores in _scores_in(part)]
    fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    logits = fields.get("logits", getattr(result, "logits", None))
    parts = [each for each in fields.values() if isinstance(each, torch.Tensor | tuple | list)]
    return _scores_in(parts if logits is None else logits)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).nan_to_num().norm())


def _losses_of_ending(returned: torch.Tensor, outputs: torch.Tensor) -> Set[str]:
    """The losses of the ending that fits, if any: to 16 bits, with the classes last or second."""
    layouts = [returned, returned.movedim(1, -1)] if returned.ndim > 2 else [returned]
    for ending, losses in _ENDINGS:
        wanted = ending(outputs).flatten()
        if len(wanted) == returned.numel() and any(
            torch.allclose(each.flatten(), wanted, rtol=0.02, atol=0.02) for each in layouts
        ):
            return losses
    return set()

"""Describes a model to the service: what is trained, averaged, frozen, tied or kept local."""

import logging
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike

from fedscaffold._contract.checks import checked_patterns, listed, quoted
from fedscaffold._contract.corrected import default_corrected, notice_of
from fedscaffold._contract.manifest import Kinds, Tensors
from fedscaffold._coordinator.coordinator import Coordinator
from fedscaffold._coordinator.job import Job, manifest_of
from fedscaffold._site.client import Client, parts_of
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import array_dtype, memory_of, to_array
from fedscaffold.torch._model import roles
from fedscaffold.torch._model.names import ModelState, fingerprints, matching, named_tensors

_log = logging.getLogger("fedscaffold.corrected")


@dataclass(frozen=True, kw_only=True)
class Description(Kinds):
    """A model's tensors, sorted by what a job does with each."""

    weights: Tensors
    """In state_dict order, with the aliases and without the local tensors."""
    shapes: dict[str, tuple[int, ...]]
    """Of the parameters in the same order, with the local ones."""
    trainable: list[str]


def create_job(
    coordinator: Coordinator,
    name: str,
    model: torch.nn.Module,
    *,
    local: Iterable[str] = (),
    buffers: Iterable[str] = (),
    frozen: Iterable[str] = (),
    initial_variates: Mapping[str, ArrayLike] | None = None,
    exist_ok: bool = False,
    **options: Any,
) -> Job:
    """Starts a job from `model`, with the options of `Coordinator.create_job`.

    Parameters that require a gradient are trained, the others are frozen, and buffers are averaged.
    A loss's weights and a metric's state are each site's own, unless `buffers` lists them.
    Of a model with several layers, only the last is corrected, unless `corrected` says otherwise.

    Args:
        local: Glob patterns of the tensors that stay on each site.
        buffers: Patterns of the parameters that change without a gradient, and are averaged.
        frozen: Patterns of the buffers that never change, and so need not move.
    """
    found = describe(model, local=local, buffers=buffers, frozen=frozen)
    is_chosen = not options.get("corrected")
    corrected = options["corrected"] = default_corrected(
        found.shapes,
        {*found.trainable, *(a for a, each in found.tied.items() if each in found.trainable)},
        options,
        initial_variates=initial_variates,
        existing=(lambda: coordinator.job(name).status().options) if exist_ok else None,
    )
    job = coordinator.create_job(
        name,
        found.weights,
        **found.as_arguments(),
        initial_variates=initial_variates,
        exist_ok=exist_ok,
        **options,
    )
    if corrected and is_chosen and manifest_of(job).uncorrected:
        _log.warning("job %r %s; corrected=['*'] corrects all", name, notice_of(corrected))
    return job


def frozen_tensors(model: torch.nn.Module) -> Tensors:
    """What the model does not train, for `Client(frozen=...)` to spare its download."""
    tensors = {name: t for name, t in named_tensors(model).items() if not t.requires_grad}
    for name, tensor in tensors.items():
        array_dtype(name, tensor)
    # Copies, so that each round can check and restore the model against them.
    return {name: to_array(t.detach().to("cpu", copy=True)) for name, t in tensors.items()}


def hold_base(client: Client, model: torch.nn.Module) -> None:
    """Spares the client the download of each frozen tensor that the model has already."""
    calls, tensors = parts_of(client).calls, named_tensors(model)
    names = [spec.name for spec in calls.lacking_frozen if spec.name in tensors]
    with suppress(TypeError, RuntimeError, ValueError):  # a tensor has no values yet
        calls.hold_frozen({name: to_array(tensors[name]) for name in names}, copy=True)


def describe(
    model: torch.nn.Module,
    *,
    local: Iterable[str] = (),
    buffers: Iterable[str] = (),
    frozen: Iterable[str] = (),
) -> Description:
    state = ModelState(model)
    tensors, local = state.tensors, checked_patterns(local, "local")
    settings = roles.settings(state)
    stays = _selected({**tensors, **state.opaque, **settings}, local, "local")
    averaged = _selected(tensors, buffers, "buffers") - stays
    fixed = _selected(tensors, frozen, "frozen") - stays
    if both := averaged & fixed:
        raise InvalidRequest(f"buffers and frozen both match {listed(sorted(both))}")
    if trained := sorted(name for name in averaged | fixed if tensors[name].requires_grad):
        raise InvalidRequest(
            f"buffers or frozen match {listed(trained)}, so set requires_grad=False there"
        )
    shared = {name: tensor for name, tensor in tensors.items() if name not in stays}
    for name, tensor in shared.items():
        array_dtype(name, tensor)
    # The job keeps its creator's values of these, so that an export is complete.
    own = roles.of_site(state, [*shared, *state.opaque]) - averaged
    fixed |= own | (roles.quantized(state).keys() - averaged)
    tied = aliases(state, shared.keys() - own)
    shapes = {
        name: tuple(tensor.shape)
        for name, tensor in tensors.items()
        if can_be_trained(tensor) and not torch.nn.parameter.is_lazy(tensor)
    }
    distinct = {name: tensor for name, tensor in shared.items() if name not in tied}
    untrained = {name: tensor for name, tensor in distinct.items() if not tensor.requires_grad}
    fixed |= {n for n, t in untrained.items() if n not in averaged and _looks_constant(t)}
    changing = [name for name in untrained if name not in fixed]
    if unset := [name for name in changing if _is_unset(name, shared[name])]:
        raise InvalidRequest(
            f"NaN, infinity or no value is in {listed(unset)}; if the first batch "
            "sets these buffers, as it does a quantization observer's, run one through the model "
            "first; otherwise list them in frozen= if they never change, or in local="
        )
    # After the refusal, since that batch could not resize a tensor that NumPy has seen.
    arrays = {name: to_array(tensor) for name, tensor in distinct.items()}
    opaque = fingerprints({n: v for n, v in state.opaque.items() if n not in own}, local)
    constant = [name for name in untrained if name in fixed]
    return Description(
        weights={name: arrays[tied.get(name, name)] for name in shared} | opaque,
        shapes=shapes,
        trainable=[name for name in distinct if name not in untrained],
        buffers=changing,
        frozen=[*constant, *opaque],
        tied=tied,
        local=local,
        settings={n: v for n, v in settings.items() if n not in stays}
        | roles.new_in_base(state, constant),
    )


def aliases(state: ModelState, among: Set[str]) -> dict[str, str]:
    """Maps each later name of a tensor to its first."""
    # Quantized layers share their tables only on some devices.
    among = among - {name for name in roles.quantized(state) if not name.endswith("weight")}
    tensors = {name: tensor for name, tensor in state.tensors.items() if name in among}
    first: dict[object, str] = {}
    tied = {}
    for name, tensor in tensors.items():
        original = first.setdefault(memory_of(tensor), name)
        if original == name:
            continue
        other = tensors[original]
        if other is not tensor and (other.requires_grad or tensor.requires_grad):
            # Each would get its own gradient, step and correction.
            raise InvalidRequest(
                f"{quoted(original)} and {quoted(name)} are two parameters in the same memory; "
                "tie them by assigning one to the other, not through .data"
            )
        tied[name] = original
    return tied


def can_be_trained(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _looks_constant(untrained: torch.Tensor) -> bool:
    """Whether it is a parameter, or a buffer with −∞ among finite values: an attention mask."""
    if isinstance(untrained, torch.nn.Parameter):
        return True
    if _is_finite(untrained):
        return False
    finite = untrained.isfinite()
    return bool(finite.any() and (finite | untrained.isneginf()).all())


def _is_unset(name: str, buffer: torch.Tensor) -> bool:
    """Whether it awaits a first batch. An observer's range starts infinite, or empty."""
    return not _is_finite(buffer) or (name.endswith("min_val") and not buffer.numel())


def _is_finite(buffer: torch.Tensor) -> bool:
    return not buffer.is_floating_point() or bool(buffer.isfinite().all())


def _selected(tensors: Mapping[str, object], patterns: Iterable[str], option: str) -> set[str]:
    names: set[str] = set()
    for pattern in checked_patterns(patterns, option):
        if not (found := matching(tensors, [pattern])):
            raise InvalidRequest(
                f"the {option} pattern {quoted(pattern)} matches none of {listed(tensors)}"
            )
        names |= found
    return names

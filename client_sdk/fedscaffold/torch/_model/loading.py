"""Puts a job's weights into a model."""

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from numpy.typing import ArrayLike

from fedscaffold._contract.arrays import as_arrays
from fedscaffold._contract.checks import checked_patterns, listed, quoted
from fedscaffold._contract.manifest import (
    Tensors,
    TensorSpec,
    differences,
    summarised,
    supported_dtype,
)
from fedscaffold._contract.module_names import is_extra_state, is_running_statistic
from fedscaffold._site.evaluator import Evaluator
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import array_dtype, to_tensor
from fedscaffold.torch._model.names import ModelState, matching, without_fingerprints
from fedscaffold.torch._model.site_state import SiteState, check_local_state

# PyTorch's observers size these at their first batch, and to fit whatever they load.
_OBSERVED = ("min_val", "max_val", "scale", "zero_point")
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "qlinear.weight")


def load(
    model: torch.nn.Module,
    weights: Mapping[str, ArrayLike],
    *,
    local: Iterable[str] = (),
    state_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Loads `weights` into `model` with its `load_state_dict`, on its devices and in its dtypes.

    Tensors that `weights` lack stay as they are, with a warning unless they are known as local.

    Args:
        local: Glob patterns of the tensors that the job leaves on each site. Inside a site's
            `evaluate`, they are known.
        state_dir: Where `train` saves those. A model that has not had them yet gets them. Outside
            `evaluate`, it also gets the site's own statistics, as `Client.weights` would.
    """
    evaluator = Evaluator.current()
    member = evaluator or Evaluator()
    member.on_torch_load()
    state, local = ModelState(model), (*checked_patterns(local, "local"), *member.local)
    tensors = state.tensors
    arrays = without_fingerprints(
        as_arrays(weights, "weights", InvalidRequest), state.opaque, local
    )
    # The model may lack a second name for an array, as an LSTM lacks those that Opacus's has.
    matched = {id(array) for name, array in arrays.items() if name in tensors}
    arrays = {name: a for name, a in arrays.items() if name in tensors or id(a) not in matched}
    loaded = {id(tensors[name]) for name in arrays if name in tensors}
    rest = {name: tensor for name, tensor in tensors.items() if id(tensor) not in loaded}
    known = matching(rest, local)
    given = {name: tensor for name, tensor in tensors.items() if name in arrays}
    if problems := layout_differences(model, given, arrays, casts=True):
        problems += [f"the model also has {listed(rest)}"] if rest.keys() - known else []
        raise InvalidRequest(f"the model does not match the weights: {summarised(problems)}")
    saved = None if state_dir is None else SiteState(state_dir, member.owner)
    check_local_state(member, model, sorted(matching(rest, member.local)), saved)
    if saved is not None and state_dir is not None:
        saved.restore_tensors(rest)
        member.statistics.keep_in(state_dir)
        if evaluator is None:  # or else it is the evaluator that chooses the statistics
            arrays = member.statistics.for_site(arrays)
    elif unknown := [name for name in rest if name not in known]:
        warnings.warn(
            f"the weights lack {listed(unknown)}, which the model keeps as they are; "
            "if the job leaves them on each site, say so with local= or state_dir=",
            stacklevel=2,
        )
    put_weights(model, arrays, rest)


def layout_differences(
    model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], weights: Tensors, *, casts: bool
) -> list[str]:
    """Why `weights` do not fit these tensors of the model, if they do not.

    With `casts`, dtypes may differ and a lazy module takes any shape.
    """
    theirs = {
        name: TensorSpec(name, supported_dtype(name, array.dtype, InvalidRequest), array.shape)
        for name, array in weights.items()
    }
    loaded = {id(tensors[name]) for name in weights if name in tensors}
    resizable = _observers_buffers(model)
    ours = []
    for name, tensor in tensors.items():
        sent = theirs.get(name)
        if sent is None and id(tensor) in loaded:
            continue  # a second name that the job lacks, since files drop them and Opacus adds them
        if sent and casts and torch.nn.parameter.is_lazy(tensor):
            ours.append(sent)
            continue
        dtype = sent.dtype if sent and casts and not tensor.is_meta else array_dtype(name, tensor)
        fits_any = id(tensor) in resizable or is_extra_state(name)
        ours.append(TensorSpec(name, dtype, sent.shape if sent and fits_any else (*tensor.shape,)))
    problems = differences(list(theirs.values()), ours)
    unmatched = theirs.keys() ^ {spec.name for spec in ours}
    if any(is_running_statistic(name) or name.endswith(_ATTENTION_WEIGHTS) for name in unmatched):
        return [
            summarised(problems),
            "Opacus's ModuleValidator.fix replaces such layers, so if the sites call it, "
            "create the job from the fixed model and use that one everywhere",
        ]
    return problems


def put_weights(
    model: torch.nn.Module, weights: Tensors, local: Mapping[str, torch.Tensor]
) -> None:
    """Goes through `load_state_dict`, since only a module knows what follows from its state.

    `local` are tensors that the model gave out, and that may have been restored since.
    """
    state = ModelState(model)
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for key, name in state.job_names.items():
        if name in weights:
            value = to_tensor(weights[name])
            # A module may keep the very tensor that it is given, and change it.
            is_kept = is_extra_state(name) or id(state.tensors[name]) not in own
            state.original[key] = value.clone() if is_kept else value
        elif name in local:
            state.original[key] = local[name]
    load_state_dict = model.load_state_dict
    if not {"strict", "kwargs"} & inspect.signature(load_state_dict).parameters.keys():
        load_state_dict = partial(torch.nn.Module.load_state_dict, model)
    try:
        outcome = load_state_dict(state.original, strict=False)
    except RuntimeError as error:
        raise InvalidRequest(f"the model refuses the weights: {error}") from error
    for key in getattr(outcome, "unexpected_keys", ()):
        if (name := state.job_names.get(key, "")) not in weights:
            continue
        tensor, value = state.tensors[name], to_tensor(weights[name])
        if id(tensor) in own:
            with torch.no_grad():
                tensor.copy_(value)
        elif not torch.equal(tensor, value.to(tensor)):
            raise InvalidRequest(
                f"the model's state_dict() has {quoted(name)}, but its load_state_dict() ignores "
                "it, and the job's differs; let the module load it, or list it in the job's local="
            )


def _observers_buffers(model: torch.nn.Module) -> set[int]:
    return {
        id(buffer)
        for module in model.modules()
        if hasattr(module, "calculate_qparams")
        for name, buffer in module.named_buffers(recurse=False)
        if name in _OBSERVED
    }

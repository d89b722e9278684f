"""Puts a job's weights into a model."""

import copy
import inspect
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Set
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch.nn.modules.batchnorm import _NormBase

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
from fedscaffold.torch._arrays import array_dtype, fits, to_tensor
from fedscaffold.torch._model import roles
from fedscaffold.torch._model.comparison import has_bits_of
from fedscaffold.torch._model.names import ModelState, matching, without_fingerprints
from fedscaffold.torch._model.site_state import SiteState, check_local_state

# PyTorch's observers size these at their first batch, and to fit whatever they load.
_OBSERVED = ("min_val", "max_val", "scale", "zero_point")
_QUANT_STATE = ".quant_state."  # a text, whose length follows its numbers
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
    So do a loss's weights and a metric's state.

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
    arrays = as_arrays(weights, "weights", InvalidRequest)
    saved = None if state_dir is None else SiteState(state_dir, member.owner)
    own = roles.of_site(state, {*state.job_names.values(), *arrays})
    if saved is not None and own:  # the job may list some as local, so that they are saved
        own -= saved.tensor_names
    tensors, arrays = leaving_out(own, state, arrays, local)
    # The model may lack a second name for an array, as an LSTM lacks those that Opacus's has.
    matched = {id(array) for name, array in arrays.items() if name in tensors}
    arrays = {name: a for name, a in arrays.items() if name in tensors or id(a) not in matched}
    loaded = {id(tensors[name]) for name in arrays if name in tensors}
    rest = {name: tensor for name, tensor in tensors.items() if id(tensor) not in loaded}
    known = matching(rest, local)
    given = {name: tensor for name, tensor in tensors.items() if name in arrays}
    if problems := layout_differences(state, given, arrays, casts=True):
        problems += [f"the model also has {listed(rest)}"] if rest.keys() - known else []
        raise InvalidRequest(f"the model does not match the weights: {summarised(problems)}")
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
    put_weights(state, arrays, rest, [n for n, a in arrays.items() if not a.flags.writeable])


def leaving_out(
    own: Set[str], state: ModelState, weights: Tensors, local: Collection[str]
) -> tuple[dict[str, torch.Tensor], Tensors]:
    """The model's tensors and the job's, less the site's `own` and the checked fingerprints."""

    def shared(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name not in own}

    return shared(state.tensors), without_fingerprints(shared(weights), shared(state.opaque), local)


def layout_differences(
    state: ModelState, tensors: Mapping[str, torch.Tensor], weights: Tensors, *, casts: bool
) -> list[str]:
    """Why `weights` do not fit these tensors of the model, if they do not.

    With `casts`, dtypes may differ and a lazy module takes any shape.
    """
    loaded = {id(tensors[name]) for name in weights if name in tensors}
    tensors, theirs = dict(tensors), {}
    for name, array in weights.items():
        if name in tensors and fits(tensors[name], array):
            del tensors[name]
        else:
            dtype = supported_dtype(name, array.dtype, InvalidRequest)
            theirs[name] = TensorSpec(name, dtype, array.shape)
    if not (tensors or theirs):
        return []
    resizable, packed = _observers_buffers(state), roles.quantized(state)
    ours = []
    for name, tensor in tensors.items():
        sent = theirs.get(name)
        if sent is None and id(tensor) in loaded:
            continue  # a second name that the job lacks, since files drop them and Opacus adds them
        if sent and casts and torch.nn.parameter.is_lazy(tensor):
            ours.append(sent)
            continue
        may_cast = casts or (name in packed and tensor.is_floating_point())  # as the layer does
        dtype = (
            sent.dtype if sent and may_cast and not tensor.is_meta else array_dtype(name, tensor)
        )
        fits_any = id(tensor) in resizable or is_extra_state(name) or _QUANT_STATE in name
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
    state: ModelState, weights: Tensors, local: Mapping[str, torch.Tensor], frozen: Collection[str]
) -> None:
    """Goes through `load_state_dict`, since only a module knows what follows from its state.

    Args:
        local: Tensors that the model gave out, and that may have been restored since.
        frozen: The weights that are likely to be in place already, and then are left alone.
    """
    model, packed = state.model, roles.quantized(state)
    own = {
        id(t)
        for m in state.modules.values()
        for t in (*m._parameters.values(), *m._buffers.values())
    }
    right = {
        n for n in {*frozen, *packed} if n in weights and has_bits_of(state.tensors[n], weights[n])
    }
    if _loads_plainly(state, own, weights):
        with torch.no_grad():  # `load_state_dict` takes the square of a list's length in time
            for name in weights.keys() - right:
                state.tensors[name].copy_(to_tensor(weights[name]))
        return
    entries = copy.copy(state.original)
    for key, name in state.job_names.items():
        if name in packed and id(state.tensors[name]) not in own:
            del entries[key]  # bitsandbytes saves its constants, but cannot load them
            if name in weights and name not in right:
                _put_constant(state, name, packed[name], weights)
        elif name in weights and name not in right:
            value = to_tensor(weights[name])
            # A module may keep the very tensor that it is given, and change it.
            is_kept = is_extra_state(name) or id(state.tensors[name]) not in own
            entries[key] = value.clone() if is_kept else value
        elif name in local:
            entries[key] = local[name]
    load_state_dict = model.load_state_dict
    if not {"strict", "kwargs"} & inspect.signature(load_state_dict).parameters.keys():
        load_state_dict = partial(torch.nn.Module.load_state_dict, model)
    try:
        outcome = load_state_dict(entries, strict=False)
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


def _loads_plainly(state: ModelState, own: set[int], weights: Tensors) -> bool:
    """Whether loading would do nothing but copy."""
    kinds = {type(module) for module in state.modules.values()}
    plain = torch.nn.Module._load_from_state_dict, _NormBase._load_from_state_dict
    return (
        getattr(state.model.load_state_dict, "__func__", None) is torch.nn.Module.load_state_dict
        and own.issuperset(map(id, state.tensors.values()))
        and all(kind._load_from_state_dict in plain for kind in kinds)
        and not any(
            m._load_state_dict_pre_hooks or m._load_state_dict_post_hooks  # lazy modules have one
            for m in state.modules.values()
        )
        and not any(map(is_extra_state, weights))
    )


def _put_constant(state: ModelState, name: str, prefix: str, weights: Tensors) -> None:
    layer: Any = state.layers[prefix]
    if getattr(layer.weight, "quant_state", None) is None:
        state.tensors[name].copy_(to_tensor(weights[name]))
        return
    start = f"{prefix}weight."
    saved = {n: to_tensor(array).clone() for n, array in weights.items() if n.startswith(start)}
    rebuilt = type(layer.weight.quant_state).from_dict(saved, layer.weight.device)
    layer.quant_state = layer.weight.quant_state = rebuilt


def _observers_buffers(state: ModelState) -> set[int]:
    return {
        id(buffer)
        for module in state.modules.values()
        if hasattr(type(module), "calculate_qparams")
        for name, buffer in module.named_buffers(recurse=False)
        if name in _OBSERVED
    }

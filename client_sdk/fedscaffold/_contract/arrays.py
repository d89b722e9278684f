"""Checks users' arrays against a manifest, or makes a manifest from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedscaffold._contract.checks import Refusal, listed, quoted
from fedscaffold._contract.manifest import (
    FLOATS,
    Array,
    Kind,
    Manifest,
    Tensors,
    TensorSpec,
    differences,
    summarised,
    supported_dtype,
    wide_dtype,
)
from fedscaffold._contract.wire import sha256_of
from fedscaffold.errors import InvalidRequest


def as_arrays(tensors: Mapping[str, Any], what: str, refusal: Refusal) -> Tensors:
    if not isinstance(tensors, Mapping):
        raise refusal(f"{what} must map names to arrays, not be a {type(tensors).__name__}")
    arrays = {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise refusal(f"the tensor name {quoted(name)} in {what} is not a string")
        try:
            arrays[name] = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise refusal(f"tensor {quoted(name)} is not an array: {error}") from None
    return arrays


def describe(
    weights: Tensors, buffers: Iterable[str], frozen: Iterable[str], tied: Mapping[str, str]
) -> Manifest:
    """The manifest of a new job. `weights` may hold the aliases in `tied` or leave them out."""
    if not isinstance(tied, Mapping) or not all(
        isinstance(n, str) for i in tied.items() for n in i
    ):
        raise InvalidRequest(f"tied must map aliases to tensor names, not be {quoted(tied)}")
    buffer_names = _named_tensors("buffers", buffers, weights, tied)
    frozen_names = _named_tensors("frozen", frozen, weights, tied)
    specs = []
    for name, array in without_aliases(weights, tied, InvalidRequest).items():
        dtype = supported_dtype(name, array.dtype, InvalidRequest)
        if name in frozen_names:
            specs.append(TensorSpec(name, dtype, array.shape, "frozen", sha256_of(array)))
        else:
            kind: Kind = "buffer" if name in buffer_names or dtype not in FLOATS else "trainable"
            specs.append(TensorSpec(name, dtype, array.shape, kind))
    manifest = Manifest(tuple(specs), dict(tied))
    manifest.check()
    return manifest


def without_aliases(tensors: Tensors, tied: Mapping[str, str], refusal: Refusal) -> Tensors:
    """Drops the aliases, which must not differ from what they are tied to."""
    for alias, name in tied.items():
        if alias in tensors and name in tensors:
            first, second = tensors[alias], tensors[name]
            if first is not second and not (
                first.shape == second.shape and sha256_of(first) == sha256_of(second)
            ):
                raise refusal(f"tensor {quoted(alias)} is tied to {quoted(name)} but differs")
    return {name: array for name, array in tensors.items() if name not in tied}


def in_order(
    tensors: Tensors, specs: Sequence[TensorSpec], what: str, refusal: Refusal
) -> list[Array]:
    """The arrays in the order of `specs`, which they must match in name, shape and dtype."""
    given = [
        TensorSpec(name, supported_dtype(name, array.dtype, refusal), array.shape)
        for name, array in tensors.items()
    ]
    if problems := differences(specs, given):
        raise refusal(f"{what}: {summarised(problems)}")
    return [tensors[spec.name] for spec in specs]


def variates_in_order(
    variates: Mapping[str, Any], manifest: Manifest, what: str, refusal: Refusal
) -> list[Array]:
    """Variates are estimates, so any real dtype is cast to the job's.

    Those of uncorrected tensors are left out, so that a site's code need not know which they are.
    """
    arrays = as_arrays(variates, what, refusal)
    arrays = {name: array for name, array in arrays.items() if name not in manifest.uncorrected}
    with np.errstate(over="ignore"):  # the service refuses the resulting infinity by name
        for spec in manifest.variates:
            array = arrays.get(spec.name)
            if array is not None and (array.dtype in FLOATS or array.dtype.kind in "fiu"):
                arrays[spec.name] = array.astype(spec.dtype, copy=False)
    return in_order(arrays, manifest.variates, what, refusal)


def zeros_for(tensor: Array | TensorSpec) -> Array:
    """The correction of an uncorrected tensor. It is read-only, and holds one element."""
    return np.broadcast_to(np.zeros((), wide_dtype(tensor.dtype)), tensor.shape)


def _named_tensors(
    option: str, names: Iterable[str], weights: Tensors, tied: Mapping[str, str]
) -> set[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidRequest(f"{option} must be a list of tensor names, not {quoted(names)}")
    resolved = {tied.get(name, name) for name in names}
    if unknown := resolved.difference(weights):
        raise InvalidRequest(f"{option} names {listed(sorted(unknown, key=str))}: no such tensor")
    return resolved

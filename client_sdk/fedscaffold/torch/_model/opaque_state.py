"""The entries of a state_dict that are not plain tensors, and so cannot travel.

A quantized layer's packed weights never change. The job holds their SHA-256 fingerprint as a frozen
tensor, so that a site with other weights is refused. Extra state may change, so it gets a warning.
"""

import hashlib
import warnings
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import torch

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.module_names import is_extra_state
from fedscaffold._contract.wire import raw_bytes
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import to_array
from fedscaffold.torch._model.names import matching


def fingerprints(opaque: Mapping[str, object], local: Collection[str]) -> Tensors:
    stays = matching(opaque, local)
    shared = {name: value for name, value in opaque.items() if name not in stays}
    _warn_of([name for name, value in shared.items() if is_extra_state(name) and value is not None])
    return {name: _fingerprint(value) for name, value in shared.items() if not is_extra_state(name)}


def without_fingerprints(
    weights: Tensors, opaque: Mapping[str, object], local: Collection[str]
) -> Tensors:
    """The weights less their fingerprints, which it checks against the model first."""
    ours = fingerprints(opaque, local)
    if other := [n for n in ours if n in weights and not np.array_equal(ours[n], weights[n])]:
        raise InvalidRequest(
            f"{listed(other)} cannot be loaded, as quantized weights cannot, and the job's differ; "
            "build this model from the same base as the job's, quantized in the same way"
        )
    _warn_of([name for name in ours if name not in weights])
    return {name: array for name, array in weights.items() if name not in ours}


def _warn_of(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"a job cannot carry {listed(names)}, so each site keeps its own; "
            "if that is what you want, list them in the job's local=, and else make them tensors",
            stacklevel=1,
        )


def _fingerprint(value: object) -> Array:
    digest = hashlib.sha256()
    for part in _parts(value):
        digest.update(part)
    return np.frombuffer(digest.digest(), np.uint8)


def _parts(value: object) -> Iterator[bytes | memoryview]:
    match value:
        case torch.Tensor():
            yield repr(tuple(value.shape)).encode()
            yield raw_bytes(to_array(value.dequantize() if value.is_quantized else value))
        case torch.ScriptObject():
            yield from _parts(value.__getstate__())
        case Mapping():
            yield from _parts(list(value.items()))
        case list() | tuple():
            for item in value:
                yield from _parts(item)
        case np.ndarray() if not value.dtype.hasobject:
            yield raw_bytes(value)
        case str() | bytes() | int() | float() | torch.dtype():
            yield repr(value).encode()
        case _:  # its repr may hold an address, which differs on each site
            yield type(value).__name__.encode()

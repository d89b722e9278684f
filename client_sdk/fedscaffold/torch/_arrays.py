"""Conversions between PyTorch's tensors and arrays, which share their memory where they can."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold.errors import InvalidRequest

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().cpu().view(torch.int16).numpy().view(_BFLOAT16))
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if not (array.flags.carray and array.dtype.isnative):
        array = np.require(array, array.dtype.newbyteorder("="), ("C", "A", "W"))
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def array_dtype(name: str, tensor: torch.Tensor) -> np.dtype[np.generic]:
    """The dtype that `to_array` would give. Refuses a tensor that it cannot convert."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InvalidRequest(
            f"tensor {quoted(name)} has no values yet; run a lazy module once, "
            "and move a model off the meta device"
        )
    if tensor.layout != torch.strided or hasattr(tensor, "device_mesh"):
        raise InvalidRequest(
            f"tensor {quoted(name)} is sparse or sharded, and must be dense; "
            "convert it, or if it is a constant buffer, register it with persistent=False"
        )
    try:
        return _numpy_dtype(tensor.dtype)
    except (TypeError, RuntimeError):
        raise InvalidRequest(
            f"tensor {quoted(name)} has dtype {tensor.dtype}, which a job cannot hold; "
            "convert it, or if it is a constant buffer, register it with persistent=False"
        ) from None


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[np.generic]:
    return to_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def fits(tensor: torch.Tensor, array: Array) -> bool:
    """Whether it has values, in the array's shape and dtype."""
    try:
        return array_dtype("", tensor) == array.dtype and tensor.shape == array.shape
    except InvalidRequest:
        return False


def memory_of(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the same view of the same memory."""
    if not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def write_state_dict(
    weights: Tensors, path: Path, notes: Mapping[str, str], *, checkpoint: bool
) -> None:
    """Writes as `torch.save(model.state_dict(), ...)` would. Aliases share their storage.

    Args:
        notes: Become attributes of the state_dict, which `load_state_dict` ignores.
        checkpoint: Puts it under "state_dict", where Lightning and most scripts look for it.
    """
    distinct = {id(array): array for array in weights.values()}
    tensors = {key: to_tensor(array) for key, array in distinct.items()}
    state = OrderedDict((name, tensors[id(array)]) for name, array in weights.items())
    vars(state).update(notes)
    # Lightning refuses a checkpoint without a version, and migrates one from before 2.0.
    wrapped = {"state_dict": state, "pytorch-lightning_version": "2.0.0"}
    torch.save(wrapped if checkpoint else state, path)

"""Tells whether a model's tensor still holds the job's values, without copying a frozen base."""

import weakref

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from fedscaffold._contract.manifest import Array
from fedscaffold.torch._arrays import fits, to_array

_WIDTH = 4096
_PIECE = _WIDTH * 2048  # words that are summed at once, since that copies them at 8 bytes each
_SMALL = 1 << 16  # elements that are quicker to copy than to sum
_WORDS = {1: torch.int8, 2: torch.int16}

# By the id of a frozen array, the checksum of a tensor that has equalled it.
_checksums: dict[int, int] = {}


def has_bits_of(tensor: torch.Tensor, array: Array, *, is_frozen: bool = False) -> bool:
    """Whether the two are equal, which on a GPU may go by a checksum.

    Autograd's version counter would not do, since it misses a write through `.data`.

    Args:
        is_frozen: The array never changes, so a checksum can stand for it from now on.
    """
    if not fits(tensor, array):
        return False
    if (known := _checksums.get(id(array))) is not None and not tensor.is_cpu:
        return _checksum(tensor) == known
    word = np.uint8 if array.nbytes % 8 else np.uint64
    if not np.array_equal(to_array(tensor).ravel().view(word), array.ravel().view(word)):
        return False
    if is_frozen and not tensor.is_cpu and array.size > _SMALL:
        _checksums[id(array)] = _checksum(tensor)
        weakref.finalize(array, _checksums.pop, id(array), None)
    return True


def _checksum(tensor: torch.Tensor) -> int:
    """Of the exact sums of its words by row and by column, so that a reordering shows too."""
    words = (
        tensor.detach().contiguous().view(-1).view(_WORDS.get(tensor.element_size(), torch.int32))
    )
    whole = len(words) - len(words) % _WIDTH
    sums = [words[whole:].long()]
    for start in range(0, whole, _PIECE):
        rows = words[start : min(start + _PIECE, whole)].view(-1, _WIDTH)
        sums += [rows.sum(0), rows.sum(1)]
    return xxh3_128_intdigest(to_array(torch.cat(sums)).data)

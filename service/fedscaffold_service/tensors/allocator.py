"""Keeps the C allocator from returning each block's memory to the system."""

import numpy as np

_KEPT_BYTES = 8 << 20


def keep_freed_blocks() -> None:
    """glibc keeps twice as much freed memory as the largest allocation that it has seen freed.

    With blocks of 1 MiB that is less than one block's arithmetic needs, and faulting the pages in
    again takes longer than the arithmetic. See M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(_KEPT_BYTES, np.uint8)

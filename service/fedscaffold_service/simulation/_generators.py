"""Python's, NumPy's and PyTorch's global generators, of which each real site has its own."""

# ruff: noqa: SLF001 - NumPy has no quick public way to read its spare normal.

import random
import sys
from typing import Any

import numpy as np

# NumPy's stubs omit what is used of these.
_numpy_random: Any = np.random
_numpy_state: Any = np.random.mtrand._rand
_QUICK_TO_READ = np.random.SFC64(0)


class Generators:
    """As they stand now. NumPy's is swapped, which is a hundred times quicker than a copy."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), _numpy_random.get_bit_generator()
        # NumPy makes normals in pairs, and a swap drops the spare one. This reads just that.
        _numpy_state._bit_generator = _QUICK_TO_READ
        try:
            self._spare_normal = _numpy_state.get_state(legacy=False)
        finally:
            _numpy_state._bit_generator = self._numpy
        torch = sys.modules.get("torch")
        self._torch = None if torch is None else torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        _numpy_random.set_bit_generator(self._numpy)
        if self._spare_normal["has_gauss"]:
            _numpy_state.set_state(self._spare_normal | self._numpy.state)
        if self._torch is not None:
            sys.modules["torch"].set_rng_state(self._torch)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    _numpy_random.set_bit_generator(np.random.MT19937(seed))
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)


def seed_of(seed: int, place: int) -> int:
    """The coordinator has place 0, and the sites those from 1."""
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])

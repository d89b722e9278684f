"""Python's, NumPy's and PyTorch's global generators, of which each real site has its own."""

import random
import sys
from typing import Any

import numpy as np

# NumPy's stubs omit the functions that swap its bit generator.
_numpy_random: Any = np.random


class Generators:
    """A copy of the generators' states, as they are now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = _numpy_random.get_bit_generator(), np.random.get_state(legacy=False)
        torch = sys.modules.get("torch")
        self._torch = None if torch is None else torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        generator, state = self._numpy
        _numpy_random.set_bit_generator(generator)
        np.random.set_state(state)  # which also has the spare one of a pair of normals
        if self._torch is not None:
            sys.modules["torch"].set_rng_state(self._torch)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    _numpy_random.set_bit_generator(np.random.MT19937(seed))
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)


def seed_of(seed: int, place: int) -> int:
    """The seed of the coordinator, at place 0, or of a site, at the places from 1."""
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])

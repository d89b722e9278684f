"""Randomness from the operating system, which a script's fixed seed cannot repeat."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The Mersenne Twister's 624 words, of 8 bytes each, in the CPU generator's saved state.
_TWISTER_WORDS = slice(24, 24 + 624 * 8)


def secret_generator(device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(secrets.randbits(64))
    if device.type == "cpu":
        # It uses only 32 bits of a seed, few enough for whoever sees an update to try them all.
        state = generator.get_state()
        words = bytearray(secrets.token_bytes(len(state[_TWISTER_WORDS])))
        state[_TWISTER_WORDS] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)
    return generator


@contextmanager
def secret_sampling() -> Iterator[None]:
    """Opacus draws its batches from the global generator, and ε assumes that no one knows them."""
    before = torch.get_rng_state()
    torch.set_rng_state(secret_generator(torch.device("cpu")).get_state())
    try:
        yield
    finally:
        torch.set_rng_state(before)

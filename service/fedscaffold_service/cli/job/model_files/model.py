"""A model as a file gives it, whatever the format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fedscaffold._contract.manifest import Kinds, Tensors
from fedscaffold.errors import InvalidRequest

KINDS_KEY = "fedscaffold_kinds"


def read_kinds(text: str | bytes | None, path: Path) -> Kinds | None:
    """Those that `job export` recorded beside the tensors, if it wrote this file."""
    try:
        return msgspec.json.decode(text, type=Kinds) if text else None
    except (ValueError, TypeError) as error:
        raise InvalidRequest(f"the kinds of tensor in {path} are damaged: {error}") from None


def kinds_as_json(kinds: Kinds) -> str:
    return msgspec.json.encode(kinds).decode()


@dataclass(frozen=True)
class Model:
    tensors: Tensors
    tied: Mapping[str, str] = field(default_factory=dict)
    """An alias need not be among the tensors."""
    kinds: Kinds | None = None
    left_out: Sequence[str] = ()
    """The entries of the file that are not in the model."""
    is_ordered: bool = True
    """Whether the format keeps the order in which the tensors were saved."""


@dataclass(frozen=True)
class ModelFile:
    """A file of which only the header has been read."""

    sizes: Mapping[str, int]
    """The bytes of each tensor, without the aliases."""
    read: Callable[[], Model]


def recorded_ties(kinds: Kinds | None, names: Mapping[str, object]) -> dict[str, str]:
    """The ties that an export recorded, without those whose tensors have since been taken out."""
    ties = kinds.tied.items() if kinds else ()
    return {alias: name for alias, name in ties if alias in names and name in names}

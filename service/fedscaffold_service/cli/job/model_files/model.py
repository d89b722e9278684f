"""A model as a file gives it, whatever the format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fedscaffold._contract.manifest import Manifest, Tensors
from fedscaffold.errors import InvalidRequest

KINDS_KEY = "fedscaffold_kinds"


class Kinds(msgspec.Struct, frozen=True):
    """What `job export` records beside the tensors. Any tensor that it omits is trainable."""

    buffers: list[str]
    frozen: list[str]
    tied: dict[str, str]
    local: list[str]

    @classmethod
    def of(cls, manifest: Manifest) -> "Kinds":
        buffers = [spec.name for spec in manifest.tensors if spec.kind == "buffer"]
        frozen = [spec.name for spec in manifest.frozen]
        return cls(buffers, frozen, dict(manifest.tied), list(manifest.local))

    @classmethod
    def from_json(cls, text: str | bytes | None, path: Path) -> "Kinds | None":
        try:
            return msgspec.json.decode(text, type=cls) if text else None
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"the kinds of tensor in {path} are damaged: {error}") from None

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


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

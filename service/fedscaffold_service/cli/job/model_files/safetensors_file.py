"""Reads and writes .safetensors files."""

from pathlib import Path

import msgspec
import safetensors.numpy

from fedscaffold._contract.manifest import Kinds, Tensors
from fedscaffold.errors import FedScaffoldError, InvalidRequest
from fedscaffold_service.cli.job.model_files.model import (
    KINDS_KEY,
    Model,
    ModelFile,
    kinds_as_json,
    read_kinds,
    recorded_ties,
)

_LONGEST_HEADER = 100_000_000  # the format's own limit


class _Entry(msgspec.Struct):
    data_offsets: tuple[int, int]


def open_file(path: Path) -> ModelFile:
    sizes, metadata = _header(path)
    kinds = read_kinds(metadata.get(KINDS_KEY), path)
    # safetensors.torch.save_model notes each alias that it drops, with the name that it keeps.
    tied = recorded_ties(kinds, sizes) | {
        alias: name
        for alias, name in metadata.items()
        if name in sizes and alias not in sizes and alias != "format"
    }
    stored = {name: size for name, size in sizes.items() if name not in tied}
    return ModelFile(stored, lambda: Model(_tensors(path), tied, kinds, is_ordered=False))


def write(tensors: Tensors, kinds: Kinds | None, path: Path) -> None:
    if "__metadata__" in tensors:
        raise InvalidRequest("safetensors reserves the tensor name '__metadata__'; export to .npz")
    # Hugging Face's loaders want a framework named here. The bytes are the same for any.
    metadata = {"format": "pt"} | ({KINDS_KEY: kinds_as_json(kinds)} if kinds else {})
    try:
        safetensors.numpy.save_file(tensors, path, metadata=metadata)
    except safetensors.SafetensorError as error:
        raise FedScaffoldError(f"cannot write {path.name}: {error}") from None


def _header(path: Path) -> tuple[dict[str, int], dict[str, str]]:
    """The library would map the whole file, which a limit on memory can forbid."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _LONGEST_HEADER else b""
    try:
        header = msgspec.json.decode(text, type=dict[str, object])
        metadata = msgspec.convert(header.pop("__metadata__", None) or {}, dict[str, str])
        entries = msgspec.convert(header, dict[str, _Entry])
    except ValueError as error:
        raise InvalidRequest(f"{path} is not a whole safetensors file: {error}") from None
    return {name: e.data_offsets[1] - e.data_offsets[0] for name, e in entries.items()}, metadata


def _tensors(path: Path) -> Tensors:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InvalidRequest(f"{path} is not a whole safetensors file: {error}") from None
    except (TypeError, AttributeError) as error:
        raise InvalidRequest(f"{path} holds a dtype that a job cannot have: {error}") from None

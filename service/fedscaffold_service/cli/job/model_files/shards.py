"""A model in several files, with an index such as `model.safetensors.index.json`."""

import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from fedscaffold._contract.checks import listed, quoted
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.job.model_files.model import Model, ModelFile

_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-0*(?P<count>\d+)(?P<suffix>\.\w+)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def index_of(path: Path) -> Path | None:
    """The index of the model that this file is, or is a shard of."""
    if path.name.lower().endswith(".index.json"):
        return path
    if not (shard := _SHARD.fullmatch(path.name)) or shard["count"] == "1":
        return None
    index = path.with_name(f"{shard['stem']}{shard['suffix']}.index.json")
    if not index.exists() or path.name not in _shard_of_tensor(index).values():
        raise InvalidRequest(
            f"{path} is one shard of {shard['count']}; put it beside the others and "
            f"the {index.name} that lists them"
        )
    return index


def open_index(index: Path, open_shard: Callable[[Path], ModelFile]) -> ModelFile:
    shard_of = _shard_of_tensor(index)
    names = list(dict.fromkeys(shard_of.values()))
    if absent := [n for n in names if n != Path(n).name or not (index.parent / n).is_file()]:
        raise InvalidRequest(f"{index} lists the shard {listed(absent)}, which is not beside it")
    shards = {name: open_shard(index.parent / name) for name in names}

    def read() -> Model:
        parts = {name: shard.read() for name, shard in shards.items()}
        for tensor, name in shard_of.items():
            if tensor not in parts[name].tensors and tensor not in parts[name].tied:
                raise InvalidRequest(f"the shard {name} lacks {quoted(tensor)}, says {index}")
        return Model(
            {
                tensor: array
                for name, part in parts.items()
                for tensor, array in part.tensors.items()
                if shard_of.get(tensor, name) == name
            },
            {alias: tensor for part in parts.values() for alias, tensor in part.tied.items()},
            left_out=[entry for part in parts.values() for entry in part.left_out],
            is_ordered=False,
        )

    return ModelFile({n: size for s in shards.values() for n, size in s.sizes.items()}, read)


def _shard_of_tensor(index: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except ValueError as error:
        raise InvalidRequest(f"{index} is not an index of shards: {error}") from None

"""Reads and writes models in the format that a file's name gives."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedscaffold._contract.manifest import Kinds, Tensors
from fedscaffold._contract.module_names import name_clash, without_wrappers
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.job.model_files import (
    npz_file,
    pretrained,
    pytorch,
    safetensors_file,
)
from fedscaffold_service.cli.job.model_files.model import (
    Model,
    ModelFile,
)

_STATE_DICTS, _CHECKPOINTS = (".pt", ".pth", ".bin"), (".ckpt", ".tar")


def open_model(path: Path, key: str | None = None) -> ModelFile:
    """Opens a file, a model in shards or a `save_pretrained` folder.

    `key` is the entry of a PyTorch checkpoint that holds the model.
    """
    is_folder = path.is_dir()
    file = pretrained.file_to_read(path) if is_folder else path
    if index := pretrained.index_of(file):
        opened = pretrained.open_index(index, lambda shard: _open_file(shard, key))
    else:
        opened = _open_file(file, key)

    def read() -> Model:
        model = _unwrapped(opened.read())
        return pretrained.as_loaded(model, path) if is_folder else model

    plain = without_wrappers(opened.sizes)
    return ModelFile({plain[name]: size for name, size in opened.sizes.items()}, read)


def read_model(path: Path) -> Model:
    return open_model(path).read()


def writer_of(path: Path) -> Callable[[Tensors, Kinds | None, Path], None]:
    match suffix := _checked_suffix(path):
        case ".safetensors":
            return safetensors_file.write
        case ".npz":
            return npz_file.write
    return pytorch.writer(checkpoint=suffix in _CHECKPOINTS)


def _open_file(path: Path, key: str | None) -> ModelFile:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InvalidRequest(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidRequest(f"{path} is a Git LFS pointer; `git lfs pull` fetches the model")
    if (suffix := _checked_suffix(path)) in _STATE_DICTS + _CHECKPOINTS:
        return pytorch.open_file(path, key)
    if key is not None:
        raise InvalidRequest(f"--key chooses within a PyTorch checkpoint, and {path} is not one")
    return npz_file.open_file(path) if suffix == ".npz" else safetensors_file.open_file(path)


def _checked_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (
        ".safetensors",
        ".npz",
        *_STATE_DICTS,
        *_CHECKPOINTS,
    ):
        raise InvalidRequest(
            f"{path}: a model file's name ends in .safetensors, .npz or, for PyTorch, .pt, .pth, "
            ".bin, .ckpt or .tar; a folder must exist, and come from save_pretrained"
        )
    return suffix


def _unwrapped(model: Model) -> Model:
    if model.kinds:  # an export has the job's own names
        return model
    plain = without_wrappers(model.tensors.keys() | model.tied.keys())
    tied = {plain[alias]: plain[name] for alias, name in model.tied.items()}
    tensors: Tensors = {}
    for name, array in model.tensors.items():
        if tensors.setdefault(plain[name], array) is not array:
            raise name_clash(plain[name])
    return replace(model, tensors=tensors, tied={a: name for a, name in tied.items() if a != name})

"""Reads and writes PyTorch checkpoints, without importing or calling anything that one names.

`torch.load(weights_only=True)` refuses a whole checkpoint for one unknown object, such as the
training arguments, and has published bypasses before PyTorch 2.10. Here a tensor becomes a
`SavedTensor`, which only says where its values lie, and an object of any other class a `Foreign`.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import SEEK_CUR, BytesIO
from pathlib import Path
from typing import IO, Any, TypeGuard

import ml_dtypes
import numpy as np

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Array, Kinds, Tensors
from fedscaffold._contract.module_names import is_extra_state
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.job.model_files.model import (
    KINDS_KEY,
    Model,
    ModelFile,
    kinds_as_json,
    read_kinds,
)

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPE_OF_STORAGE = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
}
_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in (*_DTYPE_OF_STORAGE.values(), "uint16", "uint32", "uint64")
}
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_SAVE = "torch.save(model.state_dict(), path)"
_NOT_DENSE = {
    "_rebuild_sparse_tensor": "is sparse, and must be dense",
    "_rebuild_meta_tensor_no_storage": "is on the meta device, so the file lacks its values",
    "_rebuild_qtensor": "is quantized; save the model before quantizing it",
}


class Foreign(dict[Any, Any]):
    """The base of a stand-in for each class or function in the file. It keeps only dict items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        pass

    __init__ = __call__ = __setstate__ = append = extend = add = _ignore


@dataclass(frozen=True)
class SavedTensor:
    """Where a tensor lies in its storage, in elements. Equal ones are the same view."""

    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def view(self, storage: bytes, *, swapped: bool) -> Array:
        dtype = _DTYPES[self.dtype]
        if not self.nbytes:
            return np.empty(self.shape, dtype)
        last = self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if min(self.offset, *self.strides, 0) < 0 or (last + 1) * dtype.itemsize > len(storage):
            raise ValueError("a tensor reaches outside its storage")
        strides = [stride * dtype.itemsize for stride in self.strides]
        array: Array = np.ndarray(self.shape, dtype, storage, self.offset * dtype.itemsize, strides)
        array = array.copy().byteswap(inplace=True) if swapped else array
        return np.asarray(-array) if self.negated else array


@dataclass(frozen=True)
class Saved:
    content: object
    read_storages: Callable[[Collection[str]], dict[str, bytes]]
    big_endian: bool = False

    def arrays(self, tensors: Collection[SavedTensor]) -> dict[SavedTensor, Array]:
        storages = self.read_storages({tensor.storage for tensor in tensors})
        return {t: t.view(storages[t.storage], swapped=self.big_endian) for t in tensors}


def _open_saved(path: Path) -> Saved:
    """Reads no tensor's values. A damaged file may raise any exception."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    return _open_zip(path) if is_zip else _open_old_format(path)


def _open_zip(path: Path) -> Saved:
    def read(archive: zipfile.ZipFile, name: str) -> bytes:
        entry = archive.getinfo(f"{folder}/{name}")
        if not entry.CRC:  # torch.save can be told to leave the checksums out
            del entry.CRC
        return archive.read(entry)

    def read_storages(keys: Collection[str]) -> dict[str, bytes]:
        with zipfile.ZipFile(path) as archive:
            return {key: read(archive, f"data/{key}") for key in keys}

    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        folder = names[0].partition("/")[0]
        order = read(archive, "byteorder") if f"{folder}/byteorder" in names else b"little"
        content = _Unpickler(BytesIO(read(archive, "data.pkl"))).load()
    return Saved(content, read_storages, order == b"big")


def _open_old_format(path: Path) -> Saved:
    """Opens a file from before PyTorch 1.6: five pickles, then each storage's length and data."""
    with path.open("rb") as file:
        if _Unpickler(file).load() != _OLD_FORMAT_MAGIC:
            raise ValueError("it has another format")
        for _ in ("protocol version", "system"):
            _Unpickler(file).load()
        unpickler = _Unpickler(file)
        content, order, start = unpickler.load(), _Unpickler(file).load(), file.tell()

    def read_storages(keys: Collection[str]) -> dict[str, bytes]:
        storages = {}
        with path.open("rb") as file:
            file.seek(start)
            for key in order:
                size = int.from_bytes(file.read(8), "little") * unpickler.itemsizes[key]
                if file.tell() + size > path.stat().st_size:
                    raise EOFError("it ends inside a tensor")
                if key in keys:
                    storages[key] = file.read(size)
                else:
                    file.seek(size, SEEK_CUR)
        return storages

    return Saved(content, read_storages)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")  # for Python 2's strings
        self.itemsizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        return _REBUILDERS.get(f"{module}.{name}") or type(name, (Foreign,), {})

    def persistent_load(self, identity: Any) -> object:
        kind, storage_class, key = identity[:3]
        if kind == "module":  # the old format's note of a module's source
            return storage_class
        dtype = _DTYPE_OF_STORAGE.get(storage_class.__name__, "uint8")
        self.itemsizes[key] = _DTYPES[dtype].itemsize
        if any(identity[5:]):
            raise ValueError("it holds a view of a storage, as PyTorch 0.3 wrote them")
        return key, dtype


def _tensor(
    storage: tuple[str, str],
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: object = None,
    hooks: object = None,
    flags: Any = None,
) -> SavedTensor:
    key, dtype = storage
    shape, strides = tuple(map(int, shape)), tuple(map(int, strides))
    return SavedTensor(key, dtype, int(offset), shape, strides, bool(flags and flags.get("neg")))


def _tensor_with_dtype(storage: tuple[str, str], *arguments: Any) -> SavedTensor:
    *layout, dtype = arguments[:6]
    return _tensor((storage[0], dtype.__name__), *layout, *arguments[6:])


def _tensor_with_class(rebuild: Any, kind: Any, arguments: Any, state: object) -> object:
    # A subclass may keep its real values elsewhere, as a quantized one does.
    return rebuild(*arguments) if kind.__name__ in ("Tensor", "Parameter") else kind()


def _inner_tensor(tensor: object, *rest: object) -> object:
    return tensor


_REBUILDERS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_class,
    "torch._utils._rebuild_parameter": _inner_tensor,
    "torch._utils._rebuild_parameter_with_state": _inner_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _inner_tensor,
}


def open_file(path: Path, key: str | None = None) -> ModelFile:
    with _damage_reported(path):
        saved = _open_saved(path)
    state = _state_dict_in(saved.content, key, path)
    tensors = _tensors_in(state, path)
    first: dict[SavedTensor, str] = {}
    tied = {
        name: original
        for name, tensor in tensors.items()
        if tensor.nbytes and (original := first.setdefault(tensor, name)) != name
    }
    kinds = read_kinds(getattr(state, KINDS_KEY, None), path)

    def read() -> Model:
        with _damage_reported(path):
            arrays = saved.arrays(set(tensors.values()))
        left_out = [name for name in state if name not in tensors]
        return Model({name: arrays[t] for name, t in tensors.items()}, tied, kinds, left_out)

    return ModelFile({name: t.nbytes for name, t in tensors.items() if name not in tied}, read)


def writer(*, checkpoint: bool) -> Callable[[Tensors, Kinds | None, Path], None]:
    from fedscaffold.torch._tooling import write_state_dict

    def write(tensors: Tensors, kinds: Kinds | None, path: Path) -> None:
        notes = {KINDS_KEY: kinds_as_json(kinds)} if kinds else {}
        write_state_dict(tensors, path, notes, checkpoint=checkpoint)

    return write


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # pickle raises a different kind for each damage
        raise InvalidRequest(
            f"{path} is damaged or cut short, or was not written by {_SAVE}: {error}"
        ) from error


def _state_dict_in(content: object, key: str | None, path: Path) -> dict[Any, Any]:
    if not _is_mapping(content):
        raise InvalidRequest(f"{path} holds a {_class_of(content)}, not a state_dict; use {_SAVE}")
    holders = [k for k, v in content.items() if _holds_tensors(v) and not is_extra_state(str(k))]
    if key is None:
        found = [name for name in _USUAL_KEYS if _is_mapping(content.get(name))] or holders
        if len(found) > 1:
            raise InvalidRequest(f"{path} holds tensors under {listed(found)}; choose with --key")
        inner: dict[Any, Any] = content[found[0]] if found else content
        if found and found[0] not in _USUAL_KEYS and any(map(_is_weight, content.values())):
            raise InvalidRequest(
                f"{path} holds tensors both under {listed(found)} and beside it; "
                "choose the former with --key, or save one state_dict"
            )
        return inner
    if key not in holders:
        others = f"; it has them under {listed(holders)}" if holders else ""
        raise InvalidRequest(f"{path} holds no tensors under {quoted(key)}{others}")
    return _state_dict_in({"state_dict": content[key]}, None, path)


def _tensors_in(state: dict[Any, Any], path: Path) -> dict[str, SavedTensor]:
    tensors = {n: t for n, t in state.items() if isinstance(n, str) and isinstance(t, SavedTensor)}
    for name, value in state.items():
        if problem := _NOT_DENSE.get(_class_of(value)):
            raise InvalidRequest(f"tensor {quoted(name)} {problem}")
        if name in tensors and value.dtype not in _DTYPES:
            raise InvalidRequest(
                f"tensor {quoted(name)} has dtype torch.{value.dtype}, which a job cannot hold"
            )
    if others := [name for name in state if name not in tensors and not is_extra_state(str(name))]:
        raise InvalidRequest(
            f"{path} is not a state_dict: no tensor is under {listed(others)}; "
            f"use {_SAVE}, with a model that is not quantized"
        )
    return tensors


def _is_mapping(value: object) -> TypeGuard[dict[Any, Any]]:
    return isinstance(value, dict) and (bool(value) or not isinstance(value, Foreign))


def _holds_tensors(value: object) -> bool:
    return _is_mapping(value) and any(isinstance(each, SavedTensor) for each in value.values())


def _is_weight(value: object) -> bool:
    """Whether it is a tensor with a shape, unlike a loss or an accuracy."""
    return isinstance(value, SavedTensor) and bool(value.shape)


def _class_of(value: object) -> str:
    return "Tensor" if isinstance(value, SavedTensor) else type(value).__name__

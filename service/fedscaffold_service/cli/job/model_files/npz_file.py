"""Reads and writes NumPy's .npz files."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import ml_dtypes
import numpy as np

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.manifest import Kinds, Tensors
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.job.model_files.model import (
    KINDS_KEY,
    Model,
    ModelFile,
    kinds_as_json,
    read_kinds,
    recorded_ties,
)

_DIRECTORY_RECORD = b"PK\x01\x02"
# The kinds are spread over the entries' comments, since np.load would list an entry of their own.
_COMMENT_BYTES = 0xFFFF


def open_file(path: Path) -> ModelFile:
    with _archive(path) as archive:
        entries = archive.infolist()
        sizes = {_name(entry): _array_bytes(archive, entry) for entry in entries}
        is_export = archive.comment == KINDS_KEY.encode()
    kinds = read_kinds(b"".join(e.comment for e in entries), path) if is_export else None
    tied = recorded_ties(kinds, sizes)
    stored = {name: size for name, size in sizes.items() if name not in tied}
    return ModelFile(stored, lambda: Model(_tensors(path), tied, kinds))


def write(tensors: Tensors, kinds: Kinds | None, path: Path) -> None:
    if names := [n for n, array in tensors.items() if array.dtype == ml_dtypes.bfloat16]:
        raise InvalidRequest(
            f".npz cannot hold bfloat16, the dtype of {listed(names)}; export to .safetensors"
        )
    record = kinds_as_json(kinds).encode() if kinds else b""
    # np.savez takes the names as keywords, and so cannot save a tensor named "file".
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = KINDS_KEY.encode()
        for name, array in tensors.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.comment, record = record[:_COMMENT_BYTES], record[_COMMENT_BYTES:]
            with archive.open(entry, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    if record:
        raise InvalidRequest(".npz cannot hold so many tied names; export to .safetensors")


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
        raise InvalidRequest(f"{path} is not a whole .npz file: {error}") from None


def _name(entry: zipfile.ZipInfo) -> str:
    return entry.filename.removesuffix(".npy")


def _array_bytes(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int:
    """The size of an entry without its six bytes of magic, version, header's length and header."""
    with archive.open(entry) as file:
        start = file.read(12)
    end = 10 if start[6:7] == b"\x01" else 12
    return max(entry.file_size - end - int.from_bytes(start[8:end], "little"), 0)


def _tensors(path: Path) -> Tensors:
    with _archive(path) as archive:
        _check_whole(archive)
        return {_name(entry): _read_entry(archive, entry, path) for entry in archive.infolist()}


def _check_whole(archive: zipfile.ZipFile) -> None:
    """Finds the damage that zipfile and NumPy would read past."""
    names = Counter(entry.removesuffix(".npy") for entry in archive.namelist())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise zipfile.BadZipFile(f"it lists {listed(repeated)} more than once")
    # A wrong length makes one record of the directory swallow the next ones.
    if any(_DIRECTORY_RECORD in entry.extra + entry.comment for entry in archive.infolist()):
        raise zipfile.BadZipFile("its list of tensors is damaged")
    # A checksum is tested at its entry's end, which NumPy never reaches if the shape is damaged.
    if (entry := archive.testzip()) is not None:
        raise zipfile.BadZipFile(f"{quoted(entry.removesuffix('.npy'))} is damaged")


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> np.ndarray:
    name = _name(entry)
    where = f"{quoted(name)} in {path}"
    with archive.open(entry) as file:
        try:
            array: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, SyntaxError, TokenError) as error:
            hint = "; save a dict with np.savez(file, **tensors)" if name == "arr_0" else ""
            raise InvalidRequest(f"{where} is not an array of numbers: {error}{hint}") from None
    if array.dtype == np.dtype("V2"):
        raise InvalidRequest(
            f"{where} has lost its dtype, as bfloat16 does in .npz; save it as safetensors"
        )
    return array

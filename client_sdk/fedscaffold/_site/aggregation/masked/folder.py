"""A site's folder: its signing key, and its variates in each masked job."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedscaffold._contract.files import make_directory, replacing
from fedscaffold._contract.manifest import Array, Tensors, TensorSpec
from fedscaffold._site.folders import PRIVATE, job_folder_name
from fedscaffold.errors import CorruptData, InvalidRequest

KEY_VARIABLE = "FEDSCAFFOLD_SITE_KEY"


def signing_key(folder: Path) -> Ed25519PrivateKey:
    """The site's key, which it makes at its first use."""
    path = Path(os.environ.get(KEY_VARIABLE) or folder / "signing.key")
    if not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        try:
            make_directory(path.parent, PRIVATE)
            with replacing(path, overwrite=False) as draft:
                draft.write_bytes(pem)
        except OSError as error:
            raise InvalidRequest(
                f"a masked job needs a folder for the site's key, and {path.parent} cannot be "
                f"written ({error.strerror}); give another as state_dir"
            ) from None
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise CorruptData(
            f"{path} is not an Ed25519 key; restore it, or delete it and give the new fingerprint "
            "to the sites that list this one in `peers`"
        )
    return key


@dataclass(frozen=True)
class Variate:
    """A site's `weight · c_i`, and what it must remember of the round that made it."""

    weighted: Array
    """In float64, with the corrected tensors one after another."""
    weight: int
    counted_round: int
    roster: list[str]
    roster_digest: str
    trained: list[bool]
    """For each corrected tensor, whether it holds a gradient of this site's."""
    initial_digest: str

    def tensors(self, specs: Sequence[TensorSpec]) -> Tensors:
        """c_i, in float64."""
        parts = np.split(self.weighted / self.weight, np.cumsum([spec.size for spec in specs]))
        return {
            spec.name: part.reshape(spec.shape) for spec, part in zip(specs, parts, strict=False)
        }


class JobFolder:
    """What one member keeps of one job. Each variate is filed under its offer's exchange key."""

    def __init__(self, site: Path, owner: str) -> None:
        self._site = site
        self._path = site / "masked-jobs" / job_folder_name(owner)
        self.variates: dict[bytes, Variate] = {}
        for draft in self._path.glob(".*.partial"):  # a killed process's
            shutil.rmtree(draft, ignore_errors=True)
        for path in self._path.glob("*.npz"):
            try:
                with np.load(path) as saved:
                    variate = Variate(saved["weighted"], **json.loads(saved["about"].item()))
            except (BadZipFile, EOFError, KeyError, ValueError):
                path.unlink()  # as for a lost one, the job starts its variates afresh
            else:
                self.variates[bytes.fromhex(path.stem)] = variate

    def save(self, key: bytes, variate: Variate) -> None:
        about = json.dumps({k: value for k, value in vars(variate).items() if k != "weighted"})
        with replacing(self._file(f"{key.hex()}.npz")) as draft:
            np.savez(draft, weighted=variate.weighted, about=about)
        self.variates[key] = variate

    def keep_only(self, key: bytes) -> None:
        for other in set(self.variates.copy()) - {key}:  # another thread may be saving one
            del self.variates[other]
            (self._path / f"{other.hex()}.npz").unlink(missing_ok=True)

    def recall(self, what: str) -> Any:
        """What `remember` was given, even in an earlier process, or else None."""
        path = self._path / f"{what}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def remember(self, what: str, value: object) -> None:
        if self.recall(what) != value:
            with replacing(self._file(f"{what}.json")) as draft:
                draft.write_text(json.dumps(value))

    def delete(self) -> None:
        self.variates = {}
        shutil.rmtree(self._path, ignore_errors=True)

    def _file(self, name: str) -> Path:
        make_directory(self._site, PRIVATE)
        make_directory(self._path, PRIVATE)
        return self._path / name

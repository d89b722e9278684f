"""The names, shapes, dtypes and kinds of a job's tensors."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fedscaffold._contract.checks import Refusal, canonical_name, is_printable, listed, quoted
from fedscaffold.errors import InvalidOption, InvalidRequest, LimitExceeded
from fedscaffold.v1 import tensor_pb2

Array = NDArray[Any]
Tensors = dict[str, Array]
Kind = Literal["trainable", "buffer", "frozen"]

FLOAT64, FLOAT32 = np.dtype("<f8"), np.dtype("<f4")
FLOATS = (FLOAT64, FLOAT32, np.dtype("<f2"), np.dtype(ml_dtypes.bfloat16))
_WHOLE = tuple(map(np.dtype, ("<i8", "<i4", "<i2", "i1", "<u8", "<u4", "<u2", "u1", "?")))
_DTYPE_CODES = {
    d: tensor_pb2.DataType.Value(f"DATA_TYPE_{d.name.upper()}") for d in FLOATS + _WHOLE
}
_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}
_KIND_CODES: dict[Kind, tensor_pb2.TensorKind.ValueType] = {
    "trainable": tensor_pb2.TENSOR_KIND_TRAINABLE,
    "buffer": tensor_pb2.TENSOR_KIND_BUFFER,
    "frozen": tensor_pb2.TENSOR_KIND_FROZEN,
}
_KINDS = {code: kind for kind, code in _KIND_CODES.items()}
_MOST_DIMENSIONS = 32  # NumPy 1's limit
# With the rest of a header, this fits the 4 MiB message that gRPC accepts by default.
_MAX_MANIFEST_BYTES = 3 << 20


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a trainable tensor's variates, and of the service's own copy of it."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def supported_dtype(name: str, dtype: np.dtype[Any], refusal: Refusal) -> np.dtype[Any]:
    """The little-endian form of `dtype`."""
    little = dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype
    if little not in _DTYPE_CODES:
        raise refusal(
            f"tensor {quoted(name)} has dtype {dtype}; "
            "use float64, float32, float16, bfloat16, an integer type or bool"
        )
    return little


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    kind: Kind = "trainable"
    digest: bytes = b""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def to_proto(self) -> tensor_pb2.TensorSpec:
        return tensor_pb2.TensorSpec(
            name=self.name,
            dtype=_DTYPE_CODES[self.dtype],
            shape=self.shape,
            kind=_KIND_CODES[self.kind],
            digest=self.digest,
        )

    @classmethod
    def from_proto(cls, spec: tensor_pb2.TensorSpec, refusal: Refusal) -> "TensorSpec":
        if spec.dtype not in _DTYPES:
            raise refusal(f"tensor {quoted(spec.name)} has no known dtype")
        # NumPy refuses even an empty array whose other dimensions overflow.
        if len(spec.shape) > _MOST_DIMENSIONS or math.prod(n or 1 for n in spec.shape) >= 2**59:
            raise refusal(f"tensor {quoted(spec.name)} has too large a shape")
        kind = _KINDS.get(spec.kind, "trainable")
        return cls(spec.name, _DTYPES[spec.dtype], tuple(spec.shape), kind, spec.digest)


@dataclass(frozen=True, kw_only=True)
class Kinds:
    """The names of a model's tensors that are not plainly trainable, as `create_job` takes them."""

    buffers: Collection[str] = ()
    frozen: Collection[str] = ()
    tied: Mapping[str, str] = field(default_factory=dict)
    local: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    """What shapes the model and is in no tensor, such as an adapter's scaling."""

    def as_arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Kinds)}


@dataclass(frozen=True)
class Manifest:
    """The description of a job's model, without its values."""

    tensors: tuple[TensorSpec, ...]
    tied: Mapping[str, str] = field(default_factory=dict)
    local: tuple[str, ...] = ()
    uncorrected: frozenset[str] = frozenset()
    """The trainable tensors that have no variate."""
    settings: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(
            buffers=[spec.name for spec in self.tensors if spec.kind == "buffer"],
            frozen=[spec.name for spec in self.frozen],
            tied=dict(self.tied),
            local=self.local,
            settings=self.settings,
        )

    @cached_property
    def frozen(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.tensors if spec.kind == "frozen")

    @cached_property
    def uploaded(self) -> tuple[TensorSpec, ...]:
        """The tensors that an update holds."""
        return tuple(spec for spec in self.tensors if spec.kind != "frozen")

    @cached_property
    def uploaded_protos(self) -> list[tensor_pb2.TensorSpec]:
        return [spec.to_proto() for spec in self.uploaded]

    @cached_property
    def trainable(self) -> tuple[TensorSpec, ...]:
        """The trainable tensors, in the dtypes of their corrections."""
        trainable = (spec for spec in self.tensors if spec.kind == "trainable")
        return tuple(replace(spec, dtype=wide_dtype(spec.dtype)) for spec in trainable)

    @cached_property
    def variates(self) -> tuple[TensorSpec, ...]:
        """The trainable tensors that have a variate."""
        return tuple(spec for spec in self.trainable if spec.name not in self.uncorrected)

    def correcting(self, patterns: Sequence[str] | None) -> "Manifest":
        """A copy with variates for the tensors that match, under any name. None matches all."""
        trainable = [spec.name for spec in self.trainable]
        corrected = set(trainable) if patterns is None else set()
        names = dict(zip(trainable, trainable, strict=True))
        names |= {alias: name for alias, name in self.tied.items() if name in names}
        for pattern in patterns or ():
            if not (found := {name for a, name in names.items() if fnmatchcase(a, pattern)}):
                raise InvalidOption(
                    f"the corrected pattern {quoted(pattern)} matches no trainable tensor; "
                    f"from the last back, they are {listed(trainable[::-1])}"
                )
            corrected |= found
        return replace(self, uncorrected=frozenset(trainable) - corrected)

    def with_aliases(self, tensors: Tensors) -> Tensors:
        return tensors | {alias: tensors[name] for alias, name in self.tied.items()}

    def to_proto(self) -> tensor_pb2.Manifest:
        tensors = [spec.to_proto() for spec in self.tensors]
        return tensor_pb2.Manifest(
            tensors=tensors,
            tied=self.tied,
            local=self.local,
            uncorrected=sorted(self.uncorrected),
            settings=self.settings,
        )

    @classmethod
    def from_proto(cls, message: tensor_pb2.Manifest) -> "Manifest":
        for spec in message.tensors:
            if spec.kind not in _KINDS:
                raise InvalidRequest(f"tensor {quoted(spec.name)} has no known kind")
        tensors = tuple(TensorSpec.from_proto(spec, InvalidRequest) for spec in message.tensors)
        tied, settings = (dict(sorted(each.items())) for each in (message.tied, message.settings))
        return cls(tensors, tied, tuple(message.local), frozenset(message.uncorrected), settings)

    def check(self) -> None:
        """Refuses a manifest that no job can have."""
        names = [spec.name for spec in self.tensors]
        if repeated := _repeated([*names, *self.tied]):
            raise InvalidRequest(f"more than one tensor is named {listed(repeated)}")
        for name in [*names, *self.tied]:
            if not name or not is_printable(canonical_name(name)):
                raise InvalidRequest(f"the tensor name {quoted(name)} is empty or unprintable")
        if unknown := set(self.tied.values()).difference(names):
            raise InvalidRequest(f"tied points to {listed(sorted(unknown))}: no such tensor")
        for spec in self.tensors:
            if spec.kind == "trainable" and spec.dtype not in FLOATS:
                raise InvalidRequest(f"tensor {quoted(spec.name)} is {spec.dtype}, not trainable")
            if len(spec.digest) != (32 if spec.kind == "frozen" else 0):
                raise InvalidRequest(
                    f"tensor {quoted(spec.name)} must have a SHA-256 digest if, and only if, "
                    "it is frozen"
                )
        if self.tensors and not self.uploaded:
            raise InvalidRequest("the model has no tensor to train or average")

    def differences_from(self, job: "Manifest") -> list[str]:
        """How this model differs from a job's, whatever their order."""
        found = differences(job.tensors, self.tensors)
        theirs = {spec.name: spec for spec in job.tensors}
        for spec in self.tensors:
            other = theirs.get(spec.name, spec)
            if spec.kind != other.kind:
                found.append(f"tensor {quoted(spec.name)} is {spec.kind}, not {other.kind}")
            elif spec.digest != other.digest:
                found.append(f"frozen tensor {quoted(spec.name)} has other values")
        if dict(self.tied) != dict(job.tied):
            found.append(f"the tied tensors are {quoted(self.tied)}, not {quoted(job.tied)}")
        if set(self.local) != set(job.local):
            found.append(f"the local tensors are {quoted(self.local)}, not {quoted(job.local)}")
        return found + setting_differences(job.settings, self.settings)


def setting_differences(expected: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    """Only settings that both have count, since wrappers and releases add and drop some."""
    return [
        f"the setting {quoted(name)} is {quoted(given[name])}, not {quoted(value)}"
        for name, value in expected.items()
        if given.get(name, value) != value
    ]


def within_size_limit(manifest: tensor_pb2.Manifest) -> tensor_pb2.Manifest:
    if (size := manifest.ByteSize()) > _MAX_MANIFEST_BYTES:
        raise LimitExceeded(
            f"the tensors' names and shapes take {size} bytes; the limit is {_MAX_MANIFEST_BYTES}"
        )
    return manifest


def differences(expected: Sequence[TensorSpec], given: Sequence[TensorSpec]) -> list[str]:
    """How `given` differs from `expected` in names, shapes and dtypes."""
    found = [f"tensor {quoted(name)} is repeated" for name in _repeated(s.name for s in given)]
    unmatched = {spec.name: spec for spec in given}
    for want in expected:
        have = unmatched.pop(want.name, None)
        if have is None:
            found.append(f"tensor {quoted(want.name)} is missing")
        elif have.shape != want.shape:
            found.append(f"tensor {quoted(want.name)} has shape {have.shape}, not {want.shape}")
        elif have.dtype != want.dtype:
            found.append(f"tensor {quoted(want.name)} has dtype {have.dtype}, not {want.dtype}")
    return found + [f"tensor {quoted(name)} is not expected" for name in unmatched]


def summarised(problems: Sequence[str], most: int = 8) -> str:
    rest = f"; and {len(problems) - most} more" if len(problems) > most else ""
    return "; ".join(problems[:most]) + rest


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]

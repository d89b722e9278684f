"""Sums: named arrays that the service adds up over the sites, showing only their totals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedscaffold._contract.checks import Refusal, checked_name, quoted, whole_number
from fedscaffold._contract.manifest import FLOAT64, FLOATS, Array, Tensors, TensorSpec, summarised
from fedscaffold.errors import InvalidRequest
from fedscaffold.v1 import tensor_pb2

Shapes = dict[str, tuple[int, ...]]

MOST_SUMS = 256
MOST_VALUES = 1 << 23
# With their positions, they fit in one message of 4 MiB.
MOST_EVALUATION_VALUES = 300_000
# The total of a hundred million such values is still finite.
LARGEST_VALUE = 1e300
OUT_OF_RANGE = f"holds NaN, infinity or a value beyond {LARGEST_VALUE:g}"
_MOST_DIMENSIONS, _LONGEST_NAME = 8, 256


@dataclass(frozen=True)
class SparseSum:
    """An evaluation's sum without its zeros, which fill most of a fine histogram."""

    shape: tuple[int, ...]
    positions: Array
    values: Array

    @classmethod
    def of(cls, array: Array) -> "SparseSum":
        positions = np.flatnonzero(array != 0)
        return cls(array.shape, positions, array.ravel()[positions])


def checked_shapes(
    shapes: Any, most_values: int = MOST_VALUES, refusal: Refusal = InvalidRequest
) -> Shapes:
    """The sums' shapes, in the order of their names. A number `n` stands for `(n,)`."""
    if not isinstance(shapes, Mapping):
        raise refusal(f"sums must map names to shapes, not be {quoted(shapes)}")
    if len(shapes) > MOST_SUMS:
        raise refusal(f"there are {len(shapes)} sums; the limit is {MOST_SUMS}")
    checked = {checked_name(name, "sum"): _shape(name, shapes[name], refusal) for name in shapes}
    if len(checked) < len(shapes) or any(len(name) > _LONGEST_NAME for name in checked):
        raise refusal(f"sums need distinct names of at most {_LONGEST_NAME} characters")
    if (values := sum(map(math.prod, checked.values()))) > most_values:
        raise refusal(f"the sums hold {values} values; the limit is {most_values}")
    return dict(sorted(checked.items()))


def checked_sums(sums: Any) -> Tensors:
    """The sums as float64, in the order of their names."""
    if not isinstance(sums, Mapping):
        raise InvalidRequest(f"sums must map names to arrays, not be a {type(sums).__name__}")
    arrays = {}
    for name, value in sums.items():
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidRequest(f"the sum {quoted(name)} is not an array: {error}") from None
        if array.dtype.kind not in "fiub" and array.dtype not in FLOATS:
            raise InvalidRequest(f"the sum {quoted(name)} holds {array.dtype}, not real numbers")
        array = array.astype(FLOAT64, copy=False)
        _check_range(name, array)
        arrays[checked_name(name, "sum")] = array
    return dict(sorted(arrays.items()))


def shapes_of(sums: Tensors) -> Shapes:
    return {name: array.shape for name, array in sums.items()}


def check_same_shapes(given: Shapes, expected: Shapes, whose: str) -> None:
    problems = [f"the sum {quoted(name)} is missing" for name in expected if name not in given]
    for name, shape in given.items():
        if name not in expected:
            problems.append(f"the sum {quoted(name)} is not expected")
        elif shape != expected[name]:
            problems.append(f"the sum {quoted(name)} has shape {shape}, not {expected[name]}")
    if problems:
        raise InvalidRequest(f"these sums differ from {whose}: {summarised(problems)}")


def as_specs(shapes: Shapes) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, FLOAT64, shape, "buffer") for name, shape in shapes.items())


def shapes_to_proto(shapes: Shapes) -> list[tensor_pb2.SumSpec]:
    return [tensor_pb2.SumSpec(name=name, shape=shape) for name, shape in shapes.items()]


def shapes_from_proto(specs: Iterable[tensor_pb2.SumSpec]) -> Shapes:
    shapes: Shapes = {}
    for spec in specs:
        if spec.name in shapes:
            raise InvalidRequest(f"the sum {quoted(spec.name)} is repeated")
        shapes[spec.name] = tuple(spec.shape)
    return shapes


def sums_to_proto(sums: Tensors) -> list[tensor_pb2.SumValues]:
    return [
        tensor_pb2.SumValues(
            spec=tensor_pb2.SumSpec(name=name, shape=each.shape),
            positions=each.positions.tolist(),
            values=each.values.tolist(),
        )
        for name, each in zip(sums, map(SparseSum.of, sums.values()), strict=True)
    ]


def sums_from_proto(messages: Sequence[tensor_pb2.SumValues]) -> dict[str, SparseSum]:
    shapes = shapes_from_proto(message.spec for message in messages)
    checked_shapes(shapes, MOST_EVALUATION_VALUES)
    sums = {}
    for (name, shape), message in zip(shapes.items(), messages, strict=True):
        positions = np.array(message.positions, np.int64)
        values = np.array(message.values, FLOAT64)
        ascend = (np.diff(positions, append=math.prod(shape)) > 0).all()
        if len(positions) != len(values) or not ascend:
            raise InvalidRequest(
                f"the sum {quoted(name)} needs a position for each value, "
                "ascending and within its shape"
            )
        _check_range(name, values)
        sums[checked_name(name, "sum")] = SparseSum(shape, positions, values)
    return dict(sorted(sums.items()))


def _check_range(name: str, values: Array) -> None:
    if not -LARGEST_VALUE <= values.min(initial=0) <= values.max(initial=0) <= LARGEST_VALUE:
        raise InvalidRequest(f"the sum {quoted(name)} {OUT_OF_RANGE}")


def _shape(name: str, shape: Any, refusal: Refusal) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if len(sizes) > _MOST_DIMENSIONS:
        raise refusal(f"the sum {quoted(name)} has more than {_MOST_DIMENSIONS} dimensions")
    what = f"each size in the shape of the sum {quoted(name)}"
    return tuple(whole_number(size, what, 1, refusal=refusal) for size in sizes)

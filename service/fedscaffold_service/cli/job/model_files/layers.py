"""Finds the last layer of a model in a file, and asks if the file has lost its tensors' order."""

import re
import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import typer

from fedscaffold import InvalidRequest, JobOptions
from fedscaffold._contract.checks import printable
from fedscaffold._contract.corrected import default_corrected
from fedscaffold._contract.manifest import FLOATS
from fedscaffold._contract.options import OPTIONS
from fedscaffold_service.cli.job.model_files.model import Model

_LOST = "the file does not keep its tensors' order, so it does not say which layer is the last"


def corrected_in_file(
    model: Model,
    aliases: Mapping[str, str],
    options: Mapping[str, Any],
    *,
    buffers: Collection[str],
    untrained: Collection[str],
    initial_variates: Collection[str] | None,
    existing: Callable[[], JobOptions] | None,
) -> Sequence[str] | None:
    """The `corrected` option for that model. `untrained` are the frozen and the local tensors."""
    names = [*{**model.tensors, **aliases}]
    is_ordered = model.is_ordered and not _was_sorted(names)
    shapes, trained = {}, set()
    for name in names if is_ordered else sorted(names, key=_by_number):
        both = {name, original := aliases.get(name, name)}
        array = model.tensors.get(original)
        if array is not None and array.dtype in FLOATS and both.isdisjoint(buffers):
            shapes[name] = array.shape
            if both.isdisjoint(untrained):
                trained.add(name)
    return default_corrected(
        shapes,
        trained,
        options,
        initial_variates=initial_variates,
        existing=existing,
        confirm=list if is_ordered else _ask,
    )


def _was_sorted(names: list[str]) -> bool:
    """Whether a bias precedes its weight, as in a file from safetensors but never in a module."""
    places = {name: place for place, name in enumerate(names)}
    return any(
        name.endswith(".bias") and place < places.get(f"{name.removesuffix('bias')}weight", 0)
        for name, place in places.items()
    )


def _by_number(name: str) -> str:
    """Sorts layer 10 after layer 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _ask(likely: list[str]) -> Sequence[str]:
    answer = printable(",".join(likely))
    if not sys.stdin.isatty():
        raise InvalidRequest(
            f"{_LOST}; name it, probably with --corrected {shlex.quote(answer)}, "
            "or give --corrected '*' to correct every layer"
        )
    typed = typer.prompt(f"{_LOST.capitalize()}.\nLayer to correct, or * for all", default=answer)
    return list(OPTIONS["corrected"].values.from_flag([typed], "--corrected"))

"""What the store holds of each member's contributions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedscaffold_service.aggregation.interface import DescribedBlob
from fedscaffold_service.rules.records import StoredUpdate
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.tensors.layout import Layout
from fedscaffold_service.tensors.sums import layout_of_sums


def update_frames(layout: Layout, update: StoredUpdate) -> list[tuple[np.dtype[Any], int] | None]:
    """For each uploaded block, its frame in the update's `weights`, if it has one."""
    left_out = update.left_out or bytes(len(layout.uploaded))
    return [
        None if is_out else (b.stored_dtype if update.holds_steps else b.dtype, b.size)
        for b, is_out in zip(layout.uploaded, left_out, strict=True)
    ]


def members_blobs(state: JobState, layout: Layout) -> Iterator[DescribedBlob]:
    sums, variate = layout_of_sums(state.options.sums).frames("model"), layout.frames("variate")
    for member in state.members.values():
        if member.sums is not None:
            yield member.sums.values, f"the sums of member {member.name!r}", sums
        yield member.variate, f"the variate of member {member.name!r}", variate
    for name, seat in state.seats.items():
        if (update := seat.update) is not None:
            holds = f"the update of member {name!r}"
            yield update.variate, holds, variate
            yield update.weights, holds, [*filter(None, update_frames(layout, update))]

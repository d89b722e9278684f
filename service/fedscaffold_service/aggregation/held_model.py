"""The model in a download: whole, or with `download_compression` as changes to the site's copy."""

from itertools import count

from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.rules.records import Blob, StoredStep
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download, Downloads


def download(
    downloads: Downloads, state: JobState, request: pb.FetchRoundRequest, lease: Lease
) -> tuple[Download, pb.Changes | None]:
    layout, held_frozen = downloads.layout, set(request.held_digests)
    model, frozen = state.models[state.record.model].weights, state.record.frozen
    lease.add([model, frozen])
    if not (state.options.download_compression and request.HasField("holdings")):
        return downloads.model(model, frozen, held_frozen), None
    # More steps than this would take as many bytes as the whole model.
    most_steps = layout.trainable_bytes // (layout.step_bytes + 1)
    steps, changes = _steps_from(state, request.holdings.model, most_steps), pb.Changes()
    if steps is not None:
        lease.add(step.values for step in steps)
        changes.steps, changes.model = (
            len(steps),
            steps[-1].after if steps else request.holdings.model,
        )
    others = [block for block in layout.blocks if block.kind != "trainable"]
    tensors = _trainable(downloads, model, steps)
    return tensors + downloads.blocks(others, model, frozen, held_frozen), changes


def _trainable(
    downloads: Downloads, model: Blob | None, steps: tuple[StoredStep, ...] | None
) -> Download:
    stored, layout = downloads.stored, downloads.layout
    if steps is None:
        arrays = (stored.weights(model, block) for block in layout.trainable)
        return Download(layout.trainable_bytes, arrays)
    arrays = (stored.read(each.values, "step", b) for each in steps for b in layout.trainable)
    return Download(len(steps) * layout.step_bytes, arrays)


def _steps_from(state: JobState, digest: bytes, most: int) -> tuple[StoredStep, ...] | None:
    """From the site's model to the latest, oldest first. None if it needs the whole model."""
    steps: tuple[StoredStep, ...] = ()
    for number in count(state.record.model, -1):
        model = state.models.get(number)
        if model is None or model.step is None:
            break
        if model.step.after == digest:
            return steps
        if len(steps) == most:
            break
        steps = (model.step, *steps)
        if model.step.before == digest:
            return steps
    return None

"""A member's download: whole, or with `download_compression` as changes to what the site holds."""

from itertools import count

from fedscaffold._contract import equations
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.aggregation.interface import RoundDownload
from fedscaffold_service.rules.records import Blob, StoredStep
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download, Downloads
from fedscaffold_service.tensors.stored import StartingPoint


def download(
    downloads: Downloads,
    state: JobState,
    member: str,
    request: pb.FetchRoundRequest,
    start: StartingPoint | None,
    lease: Lease,
) -> RoundDownload:
    layout, held_frozen = downloads.layout, set(request.held_digests)
    model, frozen = state.models[state.record.model].weights, state.record.frozen
    lease.add([model, frozen])
    if not (state.options.download_compression and request.HasField("holdings")):
        whole = downloads.model(model, frozen, held_frozen)
        return RoundDownload(whole + _correction(downloads, start) if start else whole)
    # More steps than this would take as many bytes as the whole model.
    most_steps = layout.trainable_bytes // (layout.step_bytes + 1)
    steps = _steps_from(state, request.holdings.model, most_steps)
    lease.add(step.values for step in steps or ())
    changes = _changes(state, member, request.holdings, steps)
    others = [block for block in layout.blocks if block.kind != "trainable"]
    tensors = _trainable(downloads, model, steps)
    tensors += downloads.blocks(others, model, frozen, held_frozen)
    if start:
        if not (changes.held_variate or changes.zero_variate):
            tensors += downloads.member_variate(start.c_i)
        tensors += _rounded_variate(downloads, start)
    return RoundDownload(tensors, pb.RoundHeader(changes=changes))


def _correction(downloads: Downloads, start: StartingPoint) -> Download:
    stored, layout = downloads.stored, downloads.layout
    arrays = (
        equations.correction(
            stored.round_variate(start.c, start.rounding, block), stored.variate(start.c_i, block)
        )
        for block in layout.corrected
    )
    return Download(layout.variate_bytes, arrays)


def _changes(
    state: JobState, name: str, held: pb.Holdings, steps: tuple[StoredStep, ...] | None
) -> pb.Changes:
    member, changes = state.members[name], pb.Changes()
    if steps is not None:
        changes.steps, changes.model = len(steps), steps[-1].after if steps else held.model
    if member.variate and member.variate_digest and member.variate_digest in held.variates:
        changes.held_variate = member.variate_digest
    elif (member.variate or state.record.initial_variates) is None:
        changes.zero_variate = True
    return changes


def _trainable(
    downloads: Downloads, model: Blob | None, steps: tuple[StoredStep, ...] | None
) -> Download:
    stored, layout = downloads.stored, downloads.layout
    if steps is None:
        arrays = (stored.weights(model, block) for block in layout.trainable)
        return Download(layout.trainable_bytes, arrays)
    arrays = (stored.read(each.values, "step", b) for each in steps for b in layout.trainable)
    return Download(len(steps) * layout.step_bytes, arrays)


def _rounded_variate(downloads: Downloads, start: StartingPoint) -> Download:
    blocks, rounding = downloads.layout.corrected, start.rounding
    assert rounding is not None
    arrays = (downloads.stored.int8_variate(start.c, rounding, block) for block in blocks)
    return Download(sum(block.int8_bytes for block in blocks), arrays)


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

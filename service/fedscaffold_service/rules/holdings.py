"""What a site need not download again, in a job with `download_compression`."""

from collections.abc import Set
from itertools import count

from msgspec import Struct

from fedscaffold_service.rules.records import StoredStep
from fedscaffold_service.rules.state import JobState


class HeldDigests(Struct, frozen=True):
    """The digests of what a site says that it has kept."""

    model: bytes
    variates: Set[bytes]


class Changes(Struct, frozen=True):
    steps: tuple[StoredStep, ...] | None
    """From the site's model to the latest, oldest first. None if it needs the whole model."""
    model: bytes
    """With `steps`, the digest of their result."""
    held_variate: bytes
    """The digest of the member's variate, if the site has it."""
    zero_variate: bool

    @property
    def sends_variate(self) -> bool:
        return not (self.held_variate or self.zero_variate)


def changes_for(state: JobState, name: str, held: HeldDigests, most_steps: int) -> Changes:
    member, steps = state.members[name], _steps_from(state, held.model, most_steps)
    holds_variate = member.variate is not None and member.variate_digest in held.variates
    return Changes(
        steps=steps,
        model=steps[-1].after if steps else held.model,
        held_variate=member.variate_digest if holds_variate else b"",
        zero_variate=(member.variate or state.record.initial_variates) is None,
    )


def _steps_from(state: JobState, digest: bytes, most: int) -> tuple[StoredStep, ...] | None:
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

"""What a training block needs of its round, whether that came through gRPC or Flower."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable
from weakref import WeakSet

from fedscaffold._manifest import Tensors
from fedscaffold._records import Receipt
from fedscaffold._round import Round
from fedscaffold._update import Update
from fedscaffold.errors import InvalidRequest, WrongState

_submitted: WeakSet[Round] = WeakSet()


@dataclass(frozen=True, kw_only=True)
class Assignment:
    weights: Tensors
    """A frozen tensor that is left out stays as the model has it."""
    correction: Tensors
    """Its keys are the trainable tensors."""
    submit: Callable[[Update], Receipt | None]
    """The update's arrays may be views of the model's memory."""
    leave: Callable[[], None]
    frozen: Collection[str] = ()
    tied: Mapping[str, str] = field(default_factory=dict)
    local: Sequence[str] = ()
    corrected: bool = True
    """False in a FedAvg job, whose updates have no variate."""
    owner: str | None = None
    """Whose state a `state_dir` must hold."""


@runtime_checkable
class HasAssignment(Protocol):
    """A round of the Flower bridge."""

    def _assignment(self) -> Assignment: ...


def assignment_of(round: Round | HasAssignment) -> Assignment:
    if isinstance(round, HasAssignment):
        return round._assignment()
    if not isinstance(round, Round):
        raise InvalidRequest(
            f"train takes a round from client.rounds() first, not a {type(round).__name__}"
        )
    if round in _submitted:
        raise WrongState(
            f"round {round.number} has its update already, and would ignore this one; "
            "put all of a round's epochs in one train block"
        )
    client, header = round._client, round._header
    manifest = client._calls.manifest
    # A job restored from a backup adds a suffix, and is still the same job.
    instance = header.ticket.instance.partition(".")[0]

    def submit(update: Update) -> Receipt:
        receipt = round.submit(
            update.weights,
            lr_sum=update.lr_sum,
            variate=update.variate,
            examples=update.examples,
            metrics=update.metrics,
            privacy=update.privacy,
        )
        _submitted.add(round)
        return receipt

    return Assignment(
        weights=round.weights,
        correction=round.correction,
        submit=submit,
        leave=client.leave,
        frozen={spec.name for spec in manifest.frozen},
        tied=manifest.tied,
        local=manifest.local,
        corrected=header.corrected,
        owner=f"member {client.name!r} of job {client.job!r} (instance {instance})",
    )

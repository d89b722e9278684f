"""What a training block needs of its round, whether that came through gRPC or Flower."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import singledispatch

from fedscaffold._contract.manifest import Kinds, Tensors
from fedscaffold._contract.records import JobInstance, Receipt
from fedscaffold._site.budget_rule import BudgetTerms
from fedscaffold._site.own_statistics import OwnStatistics
from fedscaffold._site.update import Update
from fedscaffold.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class Assignment(Kinds):
    """A round as a training block sees it."""

    weights: Tensors
    """A frozen tensor that is left out stays as the model has it."""
    correction: Tensors
    """Its keys are the trainable tensors."""
    submit: Callable[[Update], Receipt | None]
    """The update's arrays may be views of the model's memory."""
    leave: Callable[[], None]
    begin: Callable[[BudgetTerms | None], None] = lambda terms: None
    """The block first says which privacy budget it has. It may be refused."""
    corrected: bool = True
    """False in a FedAvg job, whose updates have no variate."""
    uncorrected: Collection[str] = ()
    """Otherwise, the trainable tensors that have no variate, and whose correction is zero."""
    owner: str | None = None
    """Whose state a `state_dir` must hold."""
    counted_rounds: int = 0
    """The job's closed rounds that counted this member; 0 for a newcomer."""
    statistics: OwnStatistics | None = None
    """The client's, which outlast the round. A Flower client keeps none."""

    @property
    def with_variates(self) -> list[str]:
        return [name for name in self.correction if self.corrected and name not in self.uncorrected]


def owner_of(member: str, job: str, instance: str) -> str:
    """An assignment's `owner`. Saved states hold this text, so it must not change."""
    return f"member {member!r} of job {job!r} (instance {JobInstance.parse(instance).original})"


@singledispatch
def assignment_of(round: object) -> Assignment:
    """The round's `Assignment`. Each kind of round registers its own function."""
    raise InvalidRequest(
        f"train takes a round from client.rounds() first, not a {type(round).__name__}"
    )

"""A round as a Flower client sees it. It offers what an SDK site's `Round` does."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flwr.common import NDArrays, Scalar
from numpy.typing import ArrayLike

from fedscaffold._contract.arrays import as_arrays, zeros_for
from fedscaffold._contract.checks import listed, optional_examples
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import JobInstance, PrivacySpent
from fedscaffold._tooling import (
    Assignment,
    BudgetRule,
    BudgetTerms,
    Update,
    assignment_of,
    check_needs_no_correction,
    checked_untrained,
    why_withheld,
)
from fedscaffold.errors import InvalidUpdate, PolicyRefusal, WrongState
from fedscaffold_flower._messages.contents import (
    COUNTED_ROUNDS,
    EVALUATES,
    FORM,
    JOB,
    LEAVE,
    MEMBER,
    ROUND,
    metrics_of_update,
    privacy_in,
    variates_of_update,
    without_reserved,
)
from fedscaffold_flower._messages.layout import MessageLayout

_log = logging.getLogger("fedscaffold")


class ClientRound:
    """The base of both APIs' rounds, which keeps an update for the reply.

    Attributes:
        number: The round's number, which goes on counting after the server restarts.
        config: Flower's config for this round.
        weights: Every tensor of the model, by name.
    """

    def __init__(
        self,
        layout: MessageLayout,
        weights: Tensors,
        correction: Tensors,
        config: Mapping[str, Any],
    ) -> None:
        self.number: int = config[ROUND]
        self.config: dict[str, Any] = without_reserved(config)
        self.weights = weights
        self._correction = correction | {n: zeros_for(weights[n]) for n in layout.uncorrected}
        self._layout = layout
        self._instance = JobInstance.parse(config[JOB])
        self._counted_rounds: int = config.get(COUNTED_ROUNDS, 0)
        self._budget = _budget_rule(config)
        self._update: Update | None = None
        self._has_left = self._correction_was_read = False

    @property
    def correction(self) -> Tensors:
        """`c − c_i` for each trainable tensor."""
        self._correction_was_read = True
        return self._correction

    def submit(
        self,
        weights: Mapping[str, ArrayLike],
        *,
        lr_sum: float | Mapping[str, float] | None = None,
        variate: Mapping[str, ArrayLike] | None = None,
        variate_delta: Mapping[str, ArrayLike] | None = None,
        untrained: Collection[str] = (),
        examples: int | None = None,
        metrics: Mapping[str, float] | None = None,
        privacy: PrivacySpent | None = None,
    ) -> None:
        """Takes the arguments of `fedscaffold.Round.submit`, and keeps them for the reply."""
        unchanged = checked_untrained(untrained, self._correction)
        zeros = {name: zeros_for(self._correction[name]) for name in unchanged}
        forms = {"variate": variate, "variate_delta": variate_delta}
        variates: dict[str, Any] = {
            f: _copied(as_arrays(t, f, InvalidUpdate) | zeros, f, self._layout.uncorrected)
            for f, t in forms.items()
            if t is not None
        }
        if len(variates) + (lr_sum is not None) != 1:
            raise InvalidUpdate("give exactly one of lr_sum, variate and variate_delta")
        if privacy is None:
            self._check_budget(None)
        self._budget.note_update()
        if metrics and not self._budget.allows("metrics"):
            _log.warning("this client has a Budget: %s", why_withheld("metrics"))
            metrics = None
        update = Update(
            weights=_copied(weights, "weights"),
            lr_sum=lr_sum,
            untrained=sorted(unchanged),
            examples=optional_examples(examples, 0, InvalidUpdate),
            metrics=metrics,
            privacy=privacy,
            **variates,
        )
        if not self._correction_was_read:
            check_needs_no_correction(self._correction, update)
        self._update = update

    def leave(self) -> None:
        """Makes the reply take this client's variate out of the job, in place of an update."""
        self._has_left = True

    def _begin(self, terms: BudgetTerms | None) -> None:
        self._check_budget(terms)
        self._budget.note_block(terms)

    def _check_budget(self, terms: BudgetTerms | None) -> None:
        if objection := self._budget.objection_to(terms):
            raise PolicyRefusal(f"this client's budget refuses the round: {''.join(objection)}")

    def _metrics_of(self, update: Update) -> dict[str, Any]:
        evaluates = update.privacy is not None and self._budget.allows("evaluations")
        return metrics_of_update(update) | ({EVALUATES: 1} if evaluates else {})

    def _assignment(self) -> Assignment:
        return Assignment(
            weights=self.weights,
            correction=self.correction,
            submit=lambda update: self.submit(**vars(update)),
            leave=self.leave,
            begin=self._begin,
            frozen=self._layout.frozen,
            tied=self._layout.tied,
            local=self._layout.local,
            settings=self._layout.settings,
            uncorrected=set(self._layout.uncorrected),
            counted_rounds=self._counted_rounds,
            owner=self._instance.original,
        )

    def _submitted(self) -> Update | None:
        """The update, or None for a client that leaves."""
        if self._has_left:
            return None
        if self._update is None:
            raise WrongState("there is nothing to reply with: train the round, or call submit")
        return self._update


def _budget_rule(config: Mapping[str, Any]) -> BudgetRule:
    return BudgetRule("flower", config[JOB], config.get(MEMBER, ""), privacy_in(config))


def check_may_evaluate(config: Mapping[str, Any]) -> None:
    """Refuses a request to evaluate, whose reply does not pass through us, under a Budget."""
    if (
        JOB in config
        and COUNTED_ROUNDS not in config
        and not _budget_rule(config).allows("evaluations")
    ):
        raise PolicyRefusal(f"this client has a Budget: {why_withheld('evaluations')}")


def _copied(tensors: Mapping[str, ArrayLike], what: str, left_out: Iterable[str] = ()) -> Tensors:
    """Copies of the arrays, which may be views of a model that goes on changing."""
    arrays, unwanted = as_arrays(tensors, what, InvalidUpdate), set(left_out)
    return {name: array.copy() for name, array in arrays.items() if name not in unwanted}


assignment_of.register(ClientRound, ClientRound._assignment)  # noqa: SLF001


class FitRound(ClientRound):
    """Takes the arguments of `NumPyClient.fit`. Train it, and return its `result()`."""

    def __init__(self, parameters: NDArrays, config: Mapping[str, Scalar]) -> None:
        layout = MessageLayout.from_config(config)
        super().__init__(layout, *layout.unpack(parameters, variates=True), config)

    def result(self) -> tuple[NDArrays, int, dict[str, Scalar]]:
        if (update := self._submitted()) is None:
            return [], 0, {LEAVE: True}
        layout = self._layout
        metrics = self._metrics_of(update)
        # A list has a place for the frozen tensors and the aliases, which an update may leave out.
        weights = {name: self.weights[name] for name in layout.frozen} | dict(update.weights)
        weights = {a: weights[name] for a, name in layout.tied.items() if name in weights} | weights
        arrays = layout.list_weights(_exactly(weights, layout.names, "weights"))
        for form, variates in variates_of_update(update).items():
            arrays += layout.list_variates(_exactly(variates, layout.corrected, form))
            metrics[FORM] = form
        return arrays, update.examples or 0, metrics


def named_weights(parameters: NDArrays, config: Mapping[str, Scalar]) -> Tensors:
    """The weights in the arguments of `NumPyClient.evaluate`, by name."""
    layout = MessageLayout.from_config(config)
    check_may_evaluate(config)
    return layout.unpack(parameters[: len(layout.names)], variates=False)[0]


def _exactly(tensors: dict[str, Any], names: Collection[str], what: str) -> Tensors:
    if odd := tensors.keys() ^ set(names):
        raise InvalidUpdate(f"{what}: tensor {listed(sorted(odd))} is missing or not expected")
    return tensors

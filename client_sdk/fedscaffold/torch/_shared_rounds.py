"""Hands the rounds that one process fetches to every process of its site."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NoReturn

from fedscaffold._contract.arrays import zeros_for
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import Evaluation
from fedscaffold._site.assignment import Assignment, assignment_of
from fedscaffold._site.client import Client
from fedscaffold._site.evaluator import Evaluate, Evaluator
from fedscaffold._site.round import Round
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold.torch._processes import Processes, process_count

_NOT_PLAIN_DATA = {"weights", "correction", "submit", "leave", "begin", "statistics"}


def rounds(client: Client | None, *, evaluate: Evaluate | None = None) -> Iterator["SharedRound"]:
    """`Client.rounds` for a site of several processes. Each calls it, after `init_process_group`.

    Args:
        client: Only that of rank 0 is used, and the others may give None.
        evaluate: Runs in every process. The service gets the result of rank 0.
    """
    return SharedRounds(client, Processes(process_count()), evaluate)


class SharedRound:
    """A round for `train`, in each process. It has `Round`'s attributes, but no `correction`."""

    def __init__(
        self, processes: Processes, weights: Tensors, heading: tuple[Any, ...], own: Round | None
    ) -> None:
        self.weights = weights
        self.number: int = heading[0]
        self.total: int | None = heading[1]
        self.config: dict[str, Any] = heading[2]
        self._processes, self._own = processes, own

    def _assignment(self) -> Assignment:
        processes = self._processes
        processes.meet("the start of a train block", None)
        own: Assignment | None = None

        def terms() -> dict[str, Any]:
            nonlocal own
            own = assignment_of(self._own)
            plain = (field.name for field in fields(own) if field.name not in _NOT_PLAIN_DATA)
            return {name: getattr(own, name) for name in plain} | {"names": list(own.correction)}

        shared = processes.from_first(terms)
        sent = {} if own is None else {n: own.correction[n] for n in own.with_variates}
        correction = processes.share_arrays(sent)
        return own or Assignment(
            weights=self.weights,
            correction={
                name: correction[name] if name in correction else zeros_for(self.weights[name])
                for name in shared.pop("names")
            },
            submit=_refuse_outside_first,
            leave=_refuse_outside_first,
            **shared,
        )

    def __repr__(self) -> str:
        return f"<Round {self.number}, shared by {self._processes.count} processes>"


assignment_of.register(SharedRound, SharedRound._assignment)


def processes_of(round: object) -> Processes:
    return round._processes if isinstance(round, SharedRound) else Processes()


class SharedRounds:
    """The iterator of a site's rounds, in each of its processes."""

    def __init__(
        self, client: Client | None, processes: Processes, evaluate: Evaluate | None
    ) -> None:
        def fetched() -> None:
            hook = None if evaluate is None else self._evaluate_everywhere
            self._fetched = checked_client(client).rounds(evaluate=hook)

        self._processes, self._evaluate = processes, evaluate
        self._is_evaluating = False
        self._frozen: Tensors = {}
        processes.from_first(fetched)

    def __iter__(self) -> "SharedRounds":
        return self

    def __next__(self) -> SharedRound:
        self._processes.meet("the next round", None)
        round = self._lead() if self._processes.is_first else self._follow()
        if round is None:
            raise StopIteration
        return round

    def _lead(self) -> SharedRound | None:
        self._is_evaluating = False
        try:
            own = next(self._fetched, None)
        except Exception as error:
            if not self._is_evaluating:  # or else the others are not listening
                self._processes.send_failure(error)
            raise
        if own is None:
            self._processes.send(None)
            return None
        heading = own.number, own.total, own.config
        self._processes.send(heading)
        return SharedRound(self._processes, self._shared(own.weights), heading, own)

    def _follow(self) -> SharedRound | None:
        while (heading := self._processes.receive()) == "evaluate":
            with Evaluator().running():  # so that `load` takes the weights as they are
                self._evaluated({})
        if heading is None:
            return None
        return SharedRound(self._processes, self._shared({}), heading, None)

    def _evaluate_everywhere(self, weights: Tensors) -> Evaluation | None:
        self._processes.send("evaluate")
        self._is_evaluating = True
        result = self._evaluated(weights)
        self._is_evaluating = False
        return result

    def _evaluated(self, weights: Tensors) -> Evaluation | None:
        if self._evaluate is None:
            raise InvalidRequest("give evaluate in every process, or in none")
        result = self._evaluate(self._shared(weights))
        self._processes.meet("the end of evaluate", None)
        return result

    def _shared(self, weights: Tensors) -> Tensors:
        """The first process's weights. A frozen tensor is one read-only array, and is sent once."""
        new = {name: a for name, a in weights.items() if self._frozen.get(name) is not a}
        is_frozen = self._processes.from_first(
            lambda: {name: not array.flags.writeable for name, array in weights.items()}
        )
        known = self._frozen | self._processes.share_arrays(new)
        self._frozen = {name: known[name] for name, frozen in is_frozen.items() if frozen}
        return {name: known[name] for name in is_frozen}


def checked_client(client: object) -> Client:
    if not isinstance(client, Client):
        raise InvalidRequest(
            f"a site's first or only process needs a Client, not a {type(client).__name__}"
        )
    return client


def _refuse_outside_first(*_: object) -> NoReturn:
    raise WrongState("only a site's first process talks to the service")

"""What a job should hold, kept in the plainest way: `c` is always worked out from every `c_i`."""

from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np


@dataclass
class Member:
    variate: np.ndarray
    standing: str = "invited"
    examples: int | None = None
    enrolment: int = 0
    counted_rounds: int = 0
    uncounted_rounds: int = 0


@dataclass(frozen=True)
class Update:
    weights: np.ndarray
    counter: int
    variate: np.ndarray
    from_rows: bool
    """It trained, and did not say that it has no examples."""


@dataclass
class OpenRound:
    key: tuple[int, int]
    c: np.ndarray
    updates: dict[str, Update] = field(default_factory=dict)


class Reference:
    """A method that the job may refuse returns the name of the error, and then changes nothing."""

    def __init__(self, x, c0, options):
        self.x, self.counter, self.c0, self.options = x, 0, c0, options
        self.start_the_server_afresh()
        self.model = 0
        self.models = {0: (x, 0)}
        self.members = {name: Member(c0) for name in options["sites"]}
        self.round = None
        self.counted = set()
        """The round, attempt, member and enrolment of each update in a closed round."""

    def start_the_server_afresh(self):
        self.m, self.v, self.average = 0.0, 1e-3**2, self.x

    def step(self, d):
        if self.options.get("server_optimizer") == "adam":
            self.m, self.v = 0.9 * self.m + 0.1 * d, 0.99 * self.v + 0.01 * d**2
            direction = self.m / (np.sqrt(self.v) + 1e-3)
        else:
            direction = self.m = self.options.get("server_momentum", 0) * self.m + d
        self.x = self.x + self.options["server_learning_rate"] * direction
        self.average = self.average + (self.options["averaging"] or 0) * (self.x - self.average)

    def enrolled(self):
        return {name: m for name, m in self.members.items() if m.standing == "enrolled"}

    def standing(self, name):
        return self.members[name].standing if name in self.members else None

    def weight(self, member):
        return 1 if self.options["weighting"] == "uniform" else member.examples or 1

    def mean_variate(self):
        members = self.enrolled().values()
        if not members:
            return self.c0
        return np.average([m.variate for m in members], 0, [self.weight(m) for m in members])

    def needs_everyone(self):
        options = self.options
        asks_all = options["fraction"] == 1 and not options["manual"]
        return asks_all and options["quorum"] is None and options["round_timeout"] is None

    def quorum(self):
        members = len(self.enrolled())
        if self.options["manual"]:
            return 1
        if self.needs_everyone():
            return members
        majority = int(self.options["fraction"] * members) // 2 + 1
        return self.options["quorum"] or (max(majority, 3) if members >= 3 else majority)

    def takes_for_mistyped(self, name):
        awaits_some = "invited" in map(self.standing, self.members)
        return awaits_some and name not in self.members and not self.options["manual"]

    def invite(self, name):
        self.members[name] = Member(self.c0)

    def enrol(self, name, examples=None):
        member = self.members.get(name) or Member(self.c0)
        examples, is_in = examples or member.examples, member.standing == "enrolled"
        if self.options["weighting"] == "examples" and (
            examples is None or (is_in and examples != member.examples)
        ):
            return "InvalidRequest"
        if examples and (refusal := self._weigh(name, member, examples)):
            return refusal
        self.members[name] = member
        if not is_in:
            member.standing, member.enrolment = "enrolled", member.enrolment + 1
            member.variate, member.uncounted_rounds = self.c0, 0
        return None

    def depart(self, name, standing):
        self.members[name].standing = standing
        if self.round:
            self.round.updates.pop(name, None)

    def roll_back(self, model):
        self.model, self.round = self.model + 1, None
        self.x, self.counter = self.models[self.model] = self.models[model]
        self.start_the_server_afresh()
        for member in self.enrolled().values():
            member.variate, member.enrolment = self.c0, member.enrolment + 1

    def open_round(self, key):
        self.round = OpenRound(key, self.mean_variate())

    def correction(self, name):
        return self.round.c - self.members[name].variate

    def receipt(self, ticket):
        """What a sound update with a ticket that was really issued gets."""
        key, member = (ticket.round, ticket.attempt), self.members[ticket.member]
        if (*key, ticket.member, ticket.enrolment) in self.counted:
            return "duplicate"
        if self.round is None or self.round.key != key:
            return "stale"
        if (member.standing, member.enrolment) != ("enrolled", ticket.enrolment):
            return "stale"
        return "duplicate" if ticket.member in self.round.updates else "accepted"

    def accept(self, name, y, sent):
        member, from_rows = self.members[name], not sent.untrained and sent.examples != 0
        if self.options["weighting"] == "auto" and member.examples is None:
            if sent.examples and (refusal := self._weigh(name, member, sent.examples)):
                return refusal
            if not sent.examples and from_rows and self._is_weighted():
                return "InvalidUpdate"
        if sent.untrained:
            variate = self.round.c
        elif sent.form == "lr_sum":
            variate = member.variate - self.round.c + (self.x - y) / sent.value
        else:
            variate = sent.value + (member.variate if sent.form == "variate_delta" else 0)
        self.round.updates[name] = Update(y, sent.counter, variate, from_rows)
        return None

    def close_round(self):
        closed, self.round = self.round, None
        weights = [self.weight(self.members[name]) for name in closed.updates]
        updates = list(closed.updates.values())
        if closed.key[0] > 0:
            step = np.average([update.weights - self.x for update in updates], 0, weights)
            self.step(step)
            counters = sum(w * update.counter for w, update in zip(weights, updates, strict=True))
            self.counter = round(Fraction(counters, sum(weights)))
            self.model += 1
            self.models[self.model] = self.x, self.counter
        for name, member in self.enrolled().items():
            member.uncounted_rounds += 1
            if name in closed.updates:
                member.variate, member.uncounted_rounds = closed.updates[name].variate, 0
                member.counted_rounds += closed.key[0] > 0
                self.counted.add((*closed.key, name, member.enrolment))

    def _is_weighted(self):
        return any(member.examples for member in self.enrolled().values())

    def _weigh(self, name, member, examples):
        """No round may mix updates that have a weight with updates that lack one."""
        updates = self.round.updates if self.round and self.options["weighting"] == "auto" else {}
        lacking = [
            other
            for other, update in updates.items()
            if other != name and update.from_rows and self.members[other].examples is None
        ]
        if lacking and self.options["manual"]:
            return "InvalidUpdate"
        for other in lacking:
            del updates[other]
        member.examples = examples
        return None

"""Which member of the job each Flower connection is.

Flower's ids change on reconnection, so a member outlives its connections. The members' names start
with a prefix, which tells them from SDK sites after a restart and keeps a Flower client from
claiming the name of a site that has a token.
"""

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from fedscaffold import Job, MemberStatus, PrivacySpent
from fedscaffold._contract.checks import checked_name, optional_examples, printable, quoted
from fedscaffold.errors import InvalidRequest, InvalidUpdate, LimitExceeded
from fedscaffold_flower._bridge import log
from fedscaffold_flower._messages.contents import EPSILON, EVALUATES

AskNames = Callable[[Sequence[str]], Mapping[str, Any]]
"""Asks new connections for their names. Those that give none are left out of the result."""

NAME_TIMEOUT = 600.0
_NAMED, _ANONYMOUS = "flower:", "flower-"


def is_flower_member(name: str) -> bool:
    return name.startswith((_NAMED, _ANONYMOUS))


class Roster:
    """The members of Flower's connections. One is `in` it while its member may take part."""

    def __init__(self, job: Job, *, weighted: bool) -> None:
        self._job, self._weighted = job, weighted
        self._weights: dict[str, int | None] = {}
        self._spent: dict[str, PrivacySpent | None] = {}
        self._first_examples: dict[str, int] = {}
        self._members: dict[str, str] = {}
        self._turned_away: set[str] = set()
        self._evicted: set[str] = set()
        self._evaluators: dict[str, bool] = {}

    def __contains__(self, connection: str) -> bool:
        return connection in self._members and self._members[connection] not in self._evicted

    @property
    def connected(self) -> Collection[str]:
        """Every live connection, with or without a member."""
        return self._members.keys() | self._turned_away

    def member(self, connection: str) -> str:
        return self._members[connection]

    def privacy_spent(self, connection: str) -> PrivacySpent | None:
        """What the client has reported. A member that it took over may have been another's."""
        name = self._members[connection]
        is_own = name.startswith(_NAMED) or name == _named_after(connection)
        return self._spent.get(name) if is_own else None

    def note_reply(self, connection: str, metrics: Mapping[str, Any]) -> None:
        self._evaluators[connection] = EPSILON not in metrics or EVALUATES in metrics

    def evaluators(self, connections: Iterable[str]) -> list[str]:
        """Those that may be asked to evaluate. Once one has a Budget, each must have said so."""
        is_private = any(self._spent.values()) or not all(self._evaluators.values())
        return [each for each in connections if self._evaluators.get(each, not is_private)]

    @property
    def connected_members(self) -> Container[str]:
        return set(self._members.values())

    def match(self, connected: Sequence[str], ask_names: AskNames | None = None) -> None:
        """Gives each connection an enrolled member, and frees those of connections that ended."""
        live = dict.fromkeys(connected)
        self._first_examples = {c: n for c, n in self._first_examples.items() if c in live}
        self._members = {c: m for c, m in self._members.items() if c in live and self._fits(c, m)}
        self._turned_away.intersection_update(live)
        self._evaluators = {c: may for c, may in self._evaluators.items() if c in live}
        new = [c for c in live if c not in self._members and c not in self._turned_away]
        names = ask_names(new) if ask_names and new else {}
        for connection, name in names.items():
            self._match_by_name(connection, name)
        members = self._job.status().members
        self._weights = {name: member.examples for name, member in members.items()}
        self._spent = {name: member.privacy for name, member in members.items()}
        self._match_anonymous([c for c in new if c not in names], members)
        evicted = {name for name, member in members.items() if member.state == "evicted"}
        for connection, name in list(self._members.items()):
            if name in evicted and name not in self._evicted:
                log.warning("client %s is left out: %r was evicted", quoted(connection), name)
            elif name not in members or members[name].state in ("invited", "retired"):
                self._enroll(connection, name)
        self._evicted = evicted

    def check_examples(self, connection: str, examples: Any) -> None:
        """Refuses a result that would have no weight, or another client's."""
        if not self._weighted:
            return
        name = self._members[connection]
        if not (examples := optional_examples(examples, 0, InvalidUpdate)):
            if self._weights.get(name) is None:
                raise InvalidUpdate("weighting='examples' needs its number of examples")
        elif name.startswith(_ANONYMOUS):
            self._first_examples.setdefault(connection, examples)
            if not self._fits(connection, name):
                raise InvalidUpdate(
                    f"it has {examples} examples, and took over a member that has "
                    f"{self._weights[name]}; it gets another member for the next round"
                )

    def add_placeholders(self, count: int) -> None:
        """Enrolls members that have no connection, until the job has `count`."""
        status = self._job.status()
        taken = set(status.members)
        for _ in range(count - status.enrolled):
            name = _unused(f"{_ANONYMOUS}vacant", taken)
            self._job.enroll(name)
            taken.add(name)

    def turn_away(self, connection: str, why: str) -> None:
        """Keeps a client out until it reconnects."""
        log.warning("client %s gets no more work: %s", quoted(connection), why)
        self._members.pop(connection, None)
        self._turned_away.add(connection)

    def _fits(self, connection: str, name: str) -> bool:
        """Whether the member suits it, which it does not once it has shown another's weight."""
        return len({self._first_examples.get(connection), self._weights.get(name)} - {None}) < 2

    def _match_by_name(self, connection: str, name: Any) -> None:
        try:
            # A node's config often numbers the sites.
            member = _NAMED + checked_name(str(name) if type(name) is int else name, "client")
        except (InvalidRequest, LimitExceeded) as error:
            return self.turn_away(connection, str(error))
        # Flower can take a while to notice that the older connection has died.
        for older in [c for c, m in self._members.items() if m == member]:
            self.turn_away(older, f"a newer connection has its name, {quoted(name)}")
        self._members[connection] = member

    def _match_anonymous(self, new: Collection[str], members: Mapping[str, MemberStatus]) -> None:
        """Each takes over a member whose connection has ended, or else gets a new one."""
        taken = set(self._members.values())
        free = {
            name: member
            for name, member in members.items()
            if name.startswith(_ANONYMOUS) and name not in taken and member.state != "retired"
        }
        # A SuperNode keeps its id when only the ServerApp restarts.
        for connection in new:
            name = _named_after(connection)
            if name in free and self._fits(connection, name):
                self._members[connection] = free.pop(name).name
        vacant = [member for member in free.values() if member.state == "enrolled"]
        last_seen_first = dict.fromkeys(
            member.name for member in sorted(vacant, key=lambda member: member.missed_rounds)
        )
        taken.update(name for name, member in members.items() if member.state != "retired")
        for connection in new:
            if connection not in self._members:
                fitting = (name for name in last_seen_first if self._fits(connection, name))
                name = next(fitting, None) or _unused(_named_after(connection), taken)
                last_seen_first.pop(name, None)
                self._members[connection] = name
                taken.add(name)

    def _enroll(self, connection: str, name: str) -> None:
        try:
            self._job.enroll(name)
        except (InvalidRequest, LimitExceeded) as error:
            self.turn_away(connection, str(error))


def _named_after(connection: str) -> str:
    return checked_name((_ANONYMOUS + printable(connection)[:40]).strip(), "member")


def _unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)

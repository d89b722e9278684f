"""One round of the job, from Flower's instructions to its replies."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fedscaffold import Evaluation, Job, Receipt
from fedscaffold._contract.checks import printable, quoted
from fedscaffold._tooling import SiteCalls, Update
from fedscaffold.errors import InvalidRequest, LimitExceeded, MemberEvicted, MemberNotFound
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_flower._bridge import log
from fedscaffold_flower._bridge.roster import Roster, is_flower_member

Result = TypeVar("Result", Update, Evaluation)

# These fail one client, and not the run.
CLIENT_ERRORS = (InvalidRequest, LimitExceeded, MemberEvicted, MemberNotFound)
_LONGEST_PAUSE = 1.0
# Not the global generator, which users seed to make Flower's own sampling repeatable.
_random = random.SystemRandom()


def send_within_limits(send: Callable[[Result], Receipt], result: Result, member: str) -> Receipt:
    """Sends a result, without its metrics if the service finds those too large."""
    try:
        return send(result)
    except LimitExceeded as error:
        if not result.metrics:
            raise
        log.warning("the history leaves out the metrics of %s: %s", member, error)
        return send(replace(result, metrics={}))


class BridgedRound:
    """An open round for Flower's `connections`, and for `site_fraction` of the SDK sites.

    With a `site_fraction` of None it asks no SDK site, and counts no member as absent.
    """

    def __init__(
        self,
        job: Job,
        calls: SiteCalls,
        roster: Roster,
        connections: Iterable[str],
        site_fraction: float | None,
        config: Mapping[str, Any],
    ) -> None:
        self._job, self._calls, self._roster = job, calls, roster
        members = {connection: roster.member(connection) for connection in connections}
        self._sites, absent = self._sample_sites(site_fraction)
        self.number = self._open([*members.values(), *self._sites, *absent], config)
        self._opened_at = time.monotonic()
        self._accepted: list[str] = []
        self._answered: set[str] = set()
        self._failed = False
        self._headers: dict[str, pb.RoundHeader] = {}
        for connection, member in members.items():
            if member not in self._seated:
                continue
            try:
                header = calls.fetch(member, header_only=True).header
            except MemberEvicted:
                continue
            if header.task == pb.TASK_TRAIN:
                self._headers[connection] = header

    @property
    def connections(self) -> list[str]:
        return list(self._headers)

    def enrollment(self, connection: str) -> int:
        return self._headers[connection].ticket.enrolment

    def counted_rounds(self, connection: str) -> int:
        return self._headers[connection].counted_rounds

    def submit(self, connection: str, read: Callable[[], Update | None]) -> None:
        """Submits the update that `read` gives. It gives None if the client leaves, or raises."""
        if connection not in self._headers:
            log.warning("ignoring a result that client %s was not asked for", quoted(connection))
            return
        if connection in self._answered:
            log.warning("ignoring a second result from client %s", quoted(connection))
            return
        header = self._headers[connection]
        member, send = header.ticket.member, partial(self._calls.submit, header)
        try:
            if (update := read()) is None:
                self._calls.leave(member)
                self._roster.turn_away(connection, "it has left the job")
            else:
                self._roster.check_examples(connection, update.examples)
                if send_within_limits(send, update, member).status == "stale":
                    raise InvalidRequest(
                        "the round was ended, or the member removed, from elsewhere"
                    )
                self._accepted.append(connection)
            self._answered.add(connection)
        except CLIENT_ERRORS as error:
            self.fail(connection, f"its result was refused: {error}")

    def fail(self, connection: str, why: str) -> None:
        self._failed = True
        self._answered.add(connection)
        ticket = self._headers[connection].ticket
        log.warning(
            "client %s (%s) failed round %d: %s",
            *(quoted(connection), ticket.member, self.number, printable(why)),
        )
        try:
            self._calls.report_failure(ticket, why)
        except (MemberEvicted, MemberNotFound):
            log.info("%s is no longer a member", ticket.member)

    def collect(self, *, accept_failures: bool, flower_saw_failures: bool) -> list[str] | None:
        """Waits for the SDK sites. Gives the connections that count, or None to discard it."""
        for connection in self._headers:
            if connection not in self._answered:
                self.fail(connection, "Flower got an error from it, or no reply in time")
        if not accept_failures and (self._failed or flower_saw_failures):
            return None
        submitted = self._wait_for_sites()
        if not accept_failures and submitted < len(self._accepted) + len(self._sites):
            return None
        return self._accepted if submitted else None

    def _open(self, seated: list[str], config: Mapping[str, Any]) -> int:
        self._seated = set(seated)
        try:
            return self._job.open_round(seated, _as_json(config) if self._sites else None)
        except (MemberEvicted, MemberNotFound):  # one has departed since it was chosen
            members = self._job.status().members
            left = [n for n in seated if n in members and members[n].state == "enrolled"]
            if len(left) in (0, len(seated)):
                raise
            self._sites = [name for name in self._sites if name in left]
            return self._open(left, config)

    def _sample_sites(self, fraction: float | None) -> tuple[list[str], list[str]]:
        """The chosen SDK sites, and the absent members, whose seats count towards retiring them."""
        if fraction is None:
            return [], []
        present: list[str] = []
        absent: list[str] = []
        connected = self._roster.connected_members
        for name, member in self._job.status().members.items():
            if member.state == "enrolled" and name not in connected:
                is_site = not is_flower_member(name)
                (present if is_site and member.present else absent).append(name)
        count = max(1, int(fraction * len(present))) if present else 0
        return _random.sample(present, count), absent

    def _wait_for_sites(self) -> int:
        """Waits for the SDK sites, and returns the number of updates that the round then has."""
        pause, announced = 0.01, False
        while True:
            status = self._job.status()
            waiting = set(status.waiting_for)
            busy = [s for s in self._sites if s in waiting and status.members[s].present]
            left = self._opened_at + (status.options.round_timeout or math.inf) - time.monotonic()
            if not busy or left <= 0:
                return status.submitted
            if not announced:
                log.info("round %d waits for the SDK sites %s", self.number, ", ".join(busy))
                announced = True
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """What SDK sites can be given of Flower's config."""
    return {key: value for key, value in config.items() if _is_json(value)}


def _is_json(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_json, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str)

"""Sees one offer through its sum: checks each roster, uploads under masks, and reveals."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedscaffold._contract import masks
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import Array
from fedscaffold._contract.words import Roster
from fedscaffold._site.aggregation.masked.pieces import Pieces
from fedscaffold._site.policy import Policy
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.streams import cancel
from fedscaffold.errors import FedScaffoldError, PolicyRefusal, ServiceUnavailable
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2

SendWords = Callable[[pb.UpdateHeader, Iterator[Array], int], object]
"""Makes one attempt at an upload of that many bytes."""

_POLL_SECONDS, _LAST_WORD_SECONDS = 30.0, 3.0

_log = logging.getLogger("fedscaffold")


@dataclass(frozen=True)
class Signer:
    """A member, as it takes part in a job's sums."""

    connection: Connection
    job: pb.JobRef
    name: str
    key: Ed25519PrivateKey
    policy: Policy
    is_awaited: threading.Event = field(default_factory=threading.Event)
    """Set while the site's own thread does nothing but wait for its sums."""


class Exchange:
    """One offer. Its exchange key and its seed never leave memory, unless the seed is revealed."""

    def __init__(self, signer: Signer, pieces: Pieces, given: bytes, send: SendWords) -> None:
        self._signer, self._pieces, self._send = signer, pieces, send
        self._secret = X25519PrivateKey.generate()
        self.key = self._secret.public_key().public_bytes_raw()
        statement = pieces.statement
        statement.member, statement.exchange_key, statement.given = signer.name, self.key, given
        self.offer = masks.signed(statement, signer.key)
        self._roster: Roster | None = None
        self._seed = b""
        self._has_revealed = self._owes_seed = False
        self.is_dropped = False
        """Set by the site's own thread, once this offer's round is behind it."""

    def follow(self) -> bool:
        """Returns once the sum is over for this offer, with whether it must be offered again."""
        connection = self._signer.connection
        while True:
            try:
                step, entries = connection.call(self._poll)
                if self.is_dropped:
                    return False
                if step.action == masking_pb2.SUM_ACTION_MASK:
                    self._upload(step.roster, entries)
                elif step.action == masking_pb2.SUM_ACTION_REVEAL:
                    self._reveal(step.roster)
                elif step.action != masking_pb2.SUM_ACTION_WAIT:
                    is_asked = step.action == masking_pb2.SUM_ACTION_AGAIN
                    return is_asked and self._pieces.may_be_offered_again
            except ServiceUnavailable as error:
                if self._signer.is_awaited.is_set():
                    raise
                # The site's own calls decide when to give up, and it then closes the connection.
                _log.debug("a masked sum is held up: %s", error)
                connection.closed.wait(1)
            except Exception as error:
                self.withdraw(type(error).__name__)
                raise

    def withdraw(self, why: str, rule: str = "") -> None:
        """Tells the service, if it can at once, so that the other sites need not wait."""
        request = self._request()
        request.withdrawal, request.rule = why, rule
        connection = self._signer.connection
        with suppress(FedScaffoldError):
            connection.call_once(
                lambda: list(connection.aggregation.FollowSum(request)),
                deadline=time.monotonic() + _LAST_WORD_SECONDS,
            )

    def _request(self) -> pb.FollowSumRequest:
        signer = self._signer
        return pb.FollowSumRequest(job=signer.job, member=signer.name, exchange_key=self.key)

    def _poll(self) -> tuple[masking_pb2.SumStep, list[masking_pb2.RosterEntry]]:
        request = self._request()
        request.wait_seconds = _POLL_SECONDS
        if self._owes_seed and self._roster is not None:
            self._owes_seed = False  # after a failed call, the sum may have been given up
            request.roster, request.seed = self._roster.number, self._seed
        replies = self._signer.connection.aggregation.FollowSum(request)
        try:
            first, *rest = replies
        finally:
            cancel(replies)
        return first.step, [entry for each in rest for entry in each.entries]

    def _upload(self, number: int, entries: list[masking_pb2.RosterEntry]) -> None:
        roster, pieces, signer = self._checked(number, entries), self._pieces, self._signer
        if self._roster is None or self._roster.digest != roster.digest:
            pieces.before_upload(roster)
            self._roster, self._seed = roster, secrets.token_bytes(masks.SEED_BYTES)
        added, subtracted = masks.shared_keys(roster, self._secret)
        nbytes = sum(
            a.size * bits // 8 for a, bits in zip(pieces.arrays, roster.bits, strict=False)
        )

        def attempt() -> None:
            mask = masks.Mask([self._seed, *added], subtracted)
            words = masking_pb2.MaskedWords(
                exchange_key=self.key, roster=number, check=mask.check()
            )
            header = pb.UpdateHeader(job=signer.job, member=signer.name, words=words)
            plain = pieces.words(roster, range(len(roster.bits)))
            self._send(header, map(mask.apply, plain), nbytes)

        signer.connection.call(attempt)

    def _reveal(self, number: int) -> None:
        if self._roster is None or self._roster.number != number:
            raise self._refusal("it asks for the seed of another roster than this site's latest")
        self._pieces.before_reveal(self._roster)
        self._has_revealed = self._owes_seed = True

    def _checked(self, number: int, entries: list[masking_pb2.RosterEntry]) -> Roster:
        policy = self._signer.policy
        if self._has_revealed:
            raise self._refusal("it asks this site to mask again what it has revealed")
        try:
            for entry in entries:
                masks.verified(entry.offer)
        except ValueError as error:
            raise self._refusal(f"an offer in its roster {error}") from None
        roster, last = Roster(number, entries), self._roster
        if self.offer not in [entry.offer for entry in entries]:
            raise self._refusal("its roster lacks this site's offer")
        if last is not None and number <= last.number and roster.digest != last.digest:
            raise self._refusal("its roster is no newer than the last")
        if fault := roster.fault() or self._pieces.fault(roster):
            raise self._refusal(fault)
        if len(entries) < policy.min_sites:
            raise self._refusal(f"its roster has fewer than {policy.min_sites} sites", "min_sites")
        for each in roster.statements if policy.peers is not None else ():
            fingerprint = masks.fingerprint(each.signing_key)
            if each.exchange_key != self.key and fingerprint not in (policy.peers or ()):
                why = f"the key of {quoted(each.member)}, {fingerprint}, is not among its peers"
                raise self._refusal(why, "peers")
        return roster

    def _refusal(self, why: str, rule: str = "secure_aggregation") -> PolicyRefusal:
        self.withdraw(why, rule)
        job = self._signer.job.name
        return PolicyRefusal(f"this site's policy ({rule}) refuses job {job!r}: {why}")

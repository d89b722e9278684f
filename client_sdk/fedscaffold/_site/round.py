"""One round, as a site sees it."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from numpy.typing import ArrayLike

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import PrivacySpent, Receipt
from fedscaffold._site.assignment import Assignment, assignment_of, owner_of
from fedscaffold._site.calls import FetchedWork, SiteCalls
from fedscaffold._site.outlet import Outlet
from fedscaffold._site.own_statistics import OwnStatistics
from fedscaffold._site.update import Update, check_needs_no_correction
from fedscaffold.errors import WrongState

_log = logging.getLogger("fedscaffold")


class Round:
    """One round at a site. Train from `weights`, add `correction` to each gradient, and `submit`.

    Attributes:
        number: From 1; a warm start is round 0.
        attempt: From 1; it grows when the service discards the round and runs it again.
        total: The job's `rounds`, or None.
        config: The job's `config`, with what `open_round` added.
        weights: Every tensor of the model. They are the site's to change, except frozen ones.
    """

    def __init__(
        self,
        calls: SiteCalls,
        work: FetchedWork,
        statistics: OwnStatistics,
        outlet: Outlet,
        on_answer: Callable[[], None],
        leave: Callable[[], None],
    ) -> None:
        header = work.header
        self.number: int = header.ticket.round
        self.attempt: int = header.ticket.attempt
        self.total: int | None = header.total_rounds if header.HasField("total_rounds") else None
        self.config: dict[str, Any] = json.loads(header.config_json or "{}")
        self.weights: Tensors = work.weights
        self._correction: Tensors | None = work.correction
        self._calls, self._header, self._start = calls, header, work.start
        self._statistics = statistics
        self._outlet, self._on_answer, self._leave = outlet, on_answer, leave
        self._was_trained = self._correction_was_read = False

    @property
    def correction(self) -> Tensors:
        """`c − c_i` for each trainable tensor, until `Client.rounds` fetches the next round."""
        if self._correction is None:
            raise WrongState(f"round {self.number} let go of its correction when the next came")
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
    ) -> Receipt:
        """Sends the trained weights, with exactly one of the three forms of the new variate.

        Args:
            lr_sum: For plain SGD: the sum of the steps' learning rates, or one for each tensor.
            variate: For any optimizer: the mean of the raw gradients, weighted by learning rate.
            variate_delta: For a site that keeps its own variate: the change in it.
            untrained: Trainable tensors that are unchanged, which the form above may leave out.
            examples: The rows of the site's data. They weigh `metrics`, and the first that a site
                gives are its weight, unless it gave one to `Client` or with its sums.

        Raises:
            InvalidUpdate: Nothing has changed, and the site may submit again.
        """
        update = Update(
            weights=weights,
            lr_sum=lr_sum,
            variate=variate,
            variate_delta=variate_delta,
            untrained=untrained,
            examples=examples,
            metrics=metrics,
            privacy=privacy,
        )
        if not self._correction_was_read:
            check_needs_no_correction(self._correction or {}, update)
        update = self._outlet.update(update)
        receipt = self._calls.submit(self._header, update, self._start)
        self._on_answer()
        if receipt.status == "stale":
            _log.warning("round %d ended without this update, so it was not counted", self.number)
        return receipt

    def fail(self, reason: str) -> None:
        """Gives the round up, so that it does not wait for this site. The history shows why."""
        self._outlet.drop_deferred()  # it may have failed in making its Budget
        self._calls.report_failure(self._header.ticket, str(reason))
        self._on_answer()

    def _assignment(self) -> Assignment:
        if self._was_trained:
            raise WrongState(
                f"round {self.number} has its update already, and would ignore this one; "
                "put all of a round's epochs in one train block"
            )
        manifest, job, member = self._calls.manifest, self._calls.job, self._header.ticket.member

        def submit(update: Update) -> Receipt:
            receipt = self.submit(**vars(update))
            self._was_trained = True
            return receipt

        return Assignment(
            weights=self.weights,
            correction=self.correction,
            submit=submit,
            leave=self._leave,
            begin=self._outlet.begin_block,
            frozen={spec.name for spec in manifest.frozen},
            tied=manifest.tied,
            local=manifest.local,
            settings=manifest.settings,
            corrected=self._header.corrected,
            uncorrected=manifest.uncorrected,
            counted_rounds=self._header.counted_rounds,
            owner=owner_of(member, job.name, job.instance),
            statistics=self._statistics,
        )

    def __repr__(self) -> str:
        return f"<Round {self.number} of job {self._calls.job.name!r}>"


def drop_correction(round: Round) -> None:
    """Frees the correction, and the copies of the model that were kept for the upload."""
    round._correction = round._start = None  # noqa: SLF001


assignment_of.register(Round, Round._assignment)  # noqa: SLF001

"""One round, as a site sees it."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from fedscaffold._manifest import Tensors
from fedscaffold._records import PrivacySpent, Receipt
from fedscaffold._site import Work
from fedscaffold._update import Update
from fedscaffold._values import config_from_json
from fedscaffold.errors import WrongState

if TYPE_CHECKING:
    from fedscaffold._client import Client

_log = logging.getLogger("fedscaffold")


class Round:
    """Train from `weights`, add `correction` to every gradient, and `submit` the result.

    Attributes:
        number: From 1; a warm start is round 0.
        total: The job's `rounds`, or None.
        config: The job's `config`, with what `open_round` added.
        weights: Every tensor of the model. They are the site's to change, except frozen ones.
    """

    def __init__(self, client: "Client", work: Work) -> None:
        header = work.header
        self.number: int = header.ticket.round
        self.total: int | None = header.total_rounds if header.HasField("total_rounds") else None
        self.config: dict[str, Any] = config_from_json(header.config_json)
        self.weights: Tensors = work.weights
        self._correction: Tensors | None = work.correction
        self._client = client
        self._header = header
        self._origin = work.origin
        self._sends = 0

    @property
    def correction(self) -> Tensors:
        """`c − c_i` for each trainable tensor, until `Client.rounds` fetches the next round."""
        if self._correction is None:
            raise WrongState(f"round {self.number} let go of its correction when the next came")
        return self._correction

    def submit(
        self,
        weights: Mapping[str, ArrayLike],
        *,
        lr_sum: float | Mapping[str, float] | None = None,
        variate: Mapping[str, ArrayLike] | None = None,
        variate_delta: Mapping[str, ArrayLike] | None = None,
        examples: int | None = None,
        metrics: Mapping[str, float] | None = None,
        privacy: PrivacySpent | None = None,
    ) -> Receipt:
        """Sends the trained weights, with exactly one of the three forms of the new variate.

        Args:
            lr_sum: For plain SGD: the sum of the steps' learning rates, or one for each tensor.
            variate: For any optimizer: the mean of the raw gradients, weighted by learning rate.
            variate_delta: For a site that keeps its own variate: the change in it.
            examples: Weighs `metrics` in the round's mean. It does not weigh the update.

        Raises:
            InvalidUpdate: Nothing has changed, and the site may submit again.
        """
        update = Update(
            weights=weights,
            lr_sum=lr_sum,
            variate=variate,
            variate_delta=variate_delta,
            examples=examples,
            metrics=metrics,
            privacy=privacy,
        )
        receipt = self._client._calls.submit(self._header, update, self._origin, self._count_send)
        self._client._settle(self._header)
        if receipt.status == "stale":
            _log.warning("round %d ended without this update, so it was not counted", self.number)
        elif receipt.status == "duplicate" and self._sends == 1:
            _log.warning(
                "another process has already submitted round %d as %r, so this update was not "
                "counted; each site needs a name of its own",
                self.number,
                self._client.name,
            )
        return receipt

    def fail(self, reason: str) -> None:
        """Gives the round up, so that it does not wait for this site. The history shows why."""
        self._client._calls.report_failure(self._header.ticket, str(reason))
        self._client._settle(self._header)

    def _count_send(self) -> None:
        self._sends += 1

    def _let_go(self) -> None:
        self._correction = self._origin = None

    def __repr__(self) -> str:
        return f"<Round {self.number} of job {self._client.job!r}>"

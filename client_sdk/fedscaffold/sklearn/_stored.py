"""A study that was stored before studies began with counts. Its totals hold the moments.

It lacks `fixed_members`, so the rows' checksums are both a sum and a buffer, whose mean says
which rows a round covered.
"""

import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.moments import Moments
from fedscaffold._contract.records import Totals
from fedscaffold._site.client import Client
from fedscaffold._site.summed_rows import VALUE_COUNTS
from fedscaffold.errors import WrongState
from fedscaffold.sklearn._study import Study

CHECKSUM = "checksum"
_CHECKSUM_ROUNDING = 1e-12


def totals_of(client: Client) -> Totals:
    """The totals. The site gives no sums, since no count has cleared its moments."""
    with suppress(WrongState):  # the job still needs this site's sums
        if client.name in (totals := client.totals()).members:
            return totals
    raise WrongState(
        f"job {client.job!r} asks for moments before any count, as an older fedscaffold did, so "
        "it takes no new site; have the study created anew"
    )


def with_counts(totals: Totals, study: Study) -> Totals:
    """The totals with counts from their moments. A quantity not all zeros counts as varied."""
    if VALUE_COUNTS in totals.sums:
        return totals
    moments, numeric, terms = Moments.from_totals(totals), len(study.numeric), len(study.terms)
    varied = moments.count * 1.0
    varied[terms:] *= (moments.mean[terms:] != 0) | (moments.variance[terms:] != 0)
    varied[numeric:terms] = np.rint(moments.mean * moments.count)[numeric:terms]
    counts = np.array([moments.count - varied, varied, varied, varied])
    return replace(totals, sums=totals.sums | {VALUE_COUNTS: counts})


def warn_of_other_rows(job: str, totals: Totals, weights: Tensors) -> None:
    if (checksum := weights.get(CHECKSUM)) and (
        abs(checksum - totals.sums[CHECKSUM] / totals.examples) > _CHECKSUM_ROUNDING
    ):
        warnings.warn(
            f"job {job!r} ended on other rows than the {totals.examples} of "
            f"{listed(totals.members)} that fixed its scaling and penalty: a site was left out, "
            "joined late or changed its table; create the job anew for the pooled model",
            stacklevel=4,
        )

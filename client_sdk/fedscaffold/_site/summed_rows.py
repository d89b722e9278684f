"""The start of a study or a refit, which fits the rows in its totals and no others."""

import warnings
from collections.abc import Iterator

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.evaluator import Evaluate
from fedscaffold._site.round import Round


def join_totals(client: Client, sums: Tensors, examples: int, rows_hash: int) -> Totals:
    """Gives the site's sums, and waits for the totals. A site that is too late is told so.

    Args:
        rows_hash: The sum of each row's hash, by which a restart with other rows is refused.
    """
    client.submit_sums(sums, examples=examples, rows_digest=f"{rows_hash % 2**64:x}")
    totals = client.totals()
    if client.name not in totals.members:
        warnings.warn(
            f"this site's rows are not in the result of job {client.job!r}, which started with "
            f"{listed(totals.members)} before it joined; only a new job can include them",
            stacklevel=3,
        )
    return totals


def rounds_in_totals(client: Client, totals: Totals, evaluate: Evaluate | None) -> Iterator[Round]:
    """The site's rounds. One outside the totals declines all, or two would differ by its rows."""
    parts_of(client).calls.compression = None  # the sites must agree to the last digit
    for round in client.rounds(evaluate=evaluate):
        if client.name in totals.members:
            yield round
        else:
            round.fail("its rows are not in the totals")

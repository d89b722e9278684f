"""Ghost clipping clips in the loss, and its optimizer would noise any gradient it is given."""

from collections.abc import Iterator
from contextlib import contextmanager

from opacus.optimizers import DPOptimizerFastGradientClipping

from fedscaffold.errors import InvalidRequest


@contextmanager
def refusing_unclipped(optimizer: DPOptimizerFastGradientClipping) -> Iterator[None]:
    """A clipped loss takes two backward passes, where any other takes one."""
    passes = 0
    accumulate = optimizer.accumulate

    def count_pass(_: object) -> None:
        nonlocal passes
        passes += 1

    def accumulate_if_clipped() -> None:
        nonlocal passes
        unclipped, passes = passes % 2, 0
        if unclipped:
            raise InvalidRequest(
                "this gradient is not clipped: with ghost clipping, compute the loss with "
                "the criterion that make_private returned"
            )
        accumulate()

    optimizer.accumulate = accumulate_if_clipped
    try:
        with optimizer.params[0].register_post_accumulate_grad_hook(count_pass):
            yield
    finally:
        del optimizer.accumulate

"""Says which masked sum has all its seeds, and what the store holds of those that have not."""

from collections.abc import Iterator

from fedscaffold_service.aggregation.interface import DescribedBlob, Plan
from fedscaffold_service.aggregation.masked import unmasking
from fedscaffold_service.aggregation.masked.sums import (
    EvaluationSum,
    MaskedSum,
    open_sums,
    sum_named,
)
from fedscaffold_service.rules import closing, totals
from fedscaffold_service.rules.records import ROUND
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.tensors.layout import Layout


def is_due(state: JobState) -> bool:
    return _complete(state) is not None


def _complete(state: JobState) -> MaskedSum | None:
    """A round comes after the evaluations of its model, which `keep_best` needs."""
    rosters = state.record.rosters
    for name, roster in sorted(rosters.items()):
        if roster.step == "add" and (name != ROUND or len(rosters) == 1):
            return sum_named(state, name)
    return None


def plan(state: JobState) -> Plan | None:
    if (each := _complete(state)) is None:
        return None
    stored, found = state.record.rosters[each.name], each.offers()
    if not each.is_whole():
        return None
    offers = [found[name] for name in stored.keys]
    words, seeds = tuple(o.words for o in offers), tuple(o.seed for o in offers)
    uploads = unmasking.Uploads(stored.number, words, seeds, each.roster())
    if isinstance(each, EvaluationSum):
        members, examples = list(stored.keys), sum(offer.examples for offer in offers)
        return unmasking.EvaluationPlan(
            each.name, each.model, each.average, members, examples, offers[0].shapes, uploads
        )
    if each.name != ROUND:
        sums = totals.plan(state)
        return sums and unmasking.EnrollmentPlan(**vars(sums), uploads=uploads)
    if (close := closing.plan(state)) is None or close.round is None:
        return None
    newcomers = sum(c.weight for c in close.counted if not state.members[c.member].has_variate)
    return unmasking.RoundPlan(**vars(close), uploads=uploads, newcomers_weight=newcomers)


def members_blobs(state: JobState, layout: Layout) -> Iterator[DescribedBlob]:
    for each in open_sums(state):
        for name, offer in each.offers().items():
            if offer.words is not None:
                frames = unmasking.WordFrames.of(layout, offer.shapes, each.roster()).all
                holds = f"the masked upload of member {name!r}"
                yield offer.words, holds, [(unmasking.BYTE, frame.nbytes) for frame in frames]

"""Plans the arithmetic that a job is due, and commits its result.

The arithmetic runs while the job goes on taking calls. Its result is committed only if the plan is
still the same, so a departure in between makes it run again.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct

from fedscaffold_service.algorithms.algorithm import Algorithm
from fedscaffold_service.algorithms.arrays import MODEL, STEP, VARIATE_SUM
from fedscaffold_service.rules import convergence, ending, membership, ranking, rounds
from fedscaffold_service.rules.records import Blob, KeptModel, OpenRound, StoredStep, StoredUpdate
from fedscaffold_service.rules.state import JobState


class Contribution(Struct, frozen=True):
    member: str
    weight: int
    variate: Blob | None
    """Its own variate before the round, if it had one."""
    update: StoredUpdate


@dataclass(frozen=True)
class Plan:
    """The inputs of a reduction. With no `round`, it only recomputes the sum of the variates."""

    round: OpenRound | None
    algorithm: Algorithm
    model: Blob | None
    model_digest: bytes
    """Empty unless a rounded step made the model."""
    arrays: Mapping[str, Blob]
    counted: tuple[Contribution, ...]
    """In the order of their names."""
    variate_sum: Blob | None
    peak: float
    """The job's `variate_peak` afterwards."""

    @property
    def blobs(self) -> list[Blob | None]:
        found = [self.model, self.variate_sum, *self.arrays.values()]
        found += self.round.blobs if self.round else ()
        for each in self.counted:
            found += [each.variate, *each.update.blobs]
        return found


@dataclass(frozen=True)
class Reduced:
    blobs: Mapping[str, Blob]
    """By the names of their arrays."""
    drifts: Mapping[str, float]
    digests: tuple[bytes, bytes] = (b"", b"")
    """With a rounded step: those of the models before and after it."""
    largest_change: float | None = None
    """In a weight, if the job has a `tolerance` to compare it with."""


def is_due(state: JobState) -> bool:
    record = state.record
    if record.round is None:
        return record.variate_sum_is_stale
    has_updates = bool(state.seats.group("submitted"))
    return record.round.sealed and has_updates and record.phase != "failed"


def plan(state: JobState) -> Plan | None:
    """What every aggregation's plan has."""
    if not is_due(state):
        return None
    record, members = state.record, state.members
    counted = tuple(
        Contribution(name, state.weight_of(members[name]), members[name].variate, update)
        for name in sorted(state.seats.group("submitted"))
        if (update := state.seats[name].update) is not None
    )
    model = state.models[record.model]
    return Plan(
        round=record.round,
        algorithm=state.algorithm,
        model=model.weights,
        model_digest=model.step.after if model.step else b"",
        arrays=record.arrays,
        counted=counted,
        variate_sum=record.variate_sum,
        peak=record.variate_peak,
    )


def commit(state: JobState, done: Plan, reduced: Reduced, best: int | None, now: float) -> None:
    """Moves x, c and every counted c_i together."""
    arrays = dict(reduced.blobs)
    model, variate_sum = arrays.pop(MODEL.name, None), arrays.pop(VARIATE_SUM.name, None)
    step = StoredStep(arrays.pop(STEP.name), *reduced.digests) if STEP.name in arrays else None
    state.change(variate_sum=variate_sum, variate_sum_is_stale=False, variate_peak=done.peak)
    if (opened := done.round) is None:
        return
    for each in done.counted:
        state.change_member(
            each.member,
            variate=each.update.variate,
            variate_magnitude=each.update.variate_magnitude,
            variate_digest=each.update.variate_digest,
            variate_key=each.update.variate_key,
            variate_round=opened.number if each.update.variate or each.update.variate_key else None,
            missed_rounds=0,
            last_round=opened.number,
            counted_rounds=state.members[each.member].counted_rounds + (opened.number > 0),
        )
    missing = _missing(state, opened)
    drifts = {each.member: each.update.drift for each in done.counted} | {**reduced.drifts}
    summary = rounds.end_round(state, opened, now, discarded=None, drifts=drifts)
    state.change(model=opened.number, warmed=True, attempts=0, failed_attempts=0)
    state.change(round_seconds=now - opened.opened_at)
    state.change(stepless=tuple(each.member for each in done.counted if each.update.took_no_step))
    if opened.number > 0:
        lost = state.models[opened.number - 1].lost_rounds
        state.models.put(opened.number, KeptModel(opened.number, model, step, lost))
        state.change(arrays=arrays, closed_rounds=state.record.closed_rounds + 1)
        convergence.note_norm(state, max(each.update.norm for each in done.counted))
    ranking.drop_old_models(state, besides={best, convergence.last_sound_model(state)})
    counts = f"{len(done.counted)} of {len(summary.participants)} members that it asked"
    state.note("closed", f"round {opened.number} closed with {counts}")
    for name in missing:
        _count_miss(state, name)
    if reduced.largest_change is not None:
        counted = (each.member for each in done.counted)
        convergence.note_movement(state, counted, reduced.largest_change)
    if why := convergence.divergence(state):
        ending.fail(state, why)


def fail(state: JobState, why: str, now: float) -> None:
    """Fails a job whose result cannot be stored. Its round goes, so that it can be resumed."""
    rounds.discard_round(state, why, now)
    remedy = "configure a lower server_learning_rate or server_momentum to resume it"
    ending.fail(state, f"{why}; {remedy}")


def _missing(state: JobState, opened: OpenRound) -> list[str]:
    """Those who let the round down. It was an absent member's round if it would have been asked."""
    names = {n for s in ("pending", "failed", "absent") for n in state.seats.group(s)}
    if not state.options.manual:
        rank = rounds.ranking(state.options.seed, opened.number, opened.attempt)
        for name in state.members.group("absent") - state.seats.keys():
            is_due = opened.last_rank is None or rank(name) <= opened.last_rank
            if is_due and state.trains(state.members[name]):
                names.add(name)
    return sorted(names)


def _count_miss(state: JobState, name: str) -> None:
    missed = state.members[name].missed_rounds + 1
    if missed < state.options.retire_after_rounds:
        state.change_member(name, missed_rounds=missed)
    else:
        membership.depart(state, name, "retired", f"it missed {missed} of its rounds in a row")

"""Changing a job's options, which also resumes it."""

from collections.abc import Mapping
from typing import Any

from fedscaffold._contract.options import FIXED_OPTIONS, with_options
from fedscaffold.errors import InvalidOption
from fedscaffold_service.rules import divergence, ending, presence, rounds
from fedscaffold_service.rules.state import JobState, option_fields


def configure(state: JobState, changes: Mapping[str, Any], now: float) -> None:
    before = state.options
    options = with_options(before, changes)
    for name in FIXED_OPTIONS:
        if getattr(options, name) != getattr(before, name):
            raise InvalidOption(f"{name} is fixed for the life of a job")
    if options.presence_timeout != before.presence_timeout:
        # Sites learn the new pace at their next heartbeat.
        presence.renew_presence(state, now + presence.heartbeat_seconds(state))
    fields = option_fields(options)
    if "config" not in changes:
        del fields["config_json"]
    state.change(**fields)
    still_kept = {array.name for array in state.algorithm.keeps}
    state.change(arrays={n: blob for n, blob in state.record.arrays.items() if n in still_kept})
    extended = "rounds" in changes or "tolerance" in changes
    if extended and (options.rounds, options.tolerance) != (before.rounds, before.tolerance):
        state.change(movement=None)
    extended = extended and not rounds.has_all_rounds(state)
    if state.record.phase == "failed" and not divergence.failure(state):
        state.change(phase="running", failure="", failed_attempts=0, retry_at=0.0)
        presence.renew_round_timeout(state, state.seats, now)
    elif state.record.phase in ("evaluating", "finished") and extended:
        # Its sites have gone home, so it starts as a new job does.
        state.change(phase="waiting")
        ending.mark_the_settled_absent(state)
    state.note("configured", f"configured {', '.join(changes) or 'nothing'}")

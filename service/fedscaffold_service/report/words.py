"""What `job status`, `job watch`, the dashboard and the report say of a job, in plain text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fedscaffold import JobStatus, MemberStatus, RoundSummary
from fedscaffold._contract.records import FAILURES
from fedscaffold_service.report.amounts import counted, duration, number
from fedscaffold_service.report.metrics import Result, Shortfall

Tone = Literal["busy", "good", "warning", "bad"]

_ALGORITHMS = {"scaffold": "SCAFFOLD", "fedavg": "FedAvg"}
_STATES = {"waiting": "Waiting to start", "running": "Training", "evaluating": "Final test"}
_FINDINGS = {
    "empty": "empty there",
    "constant": "constant there",
    "another scale": "on another scale there, from another unit or very different patients",
    "coded otherwise": "coded otherwise there, with other codes or zeros for missing values",
}
WHY_MISSING = {
    "late": "did not answer in time",
    "failed": "had an error",
    "absent": "was not connected",
    "dropped": "was dropped",
    "invited": "had not joined",
    "left": "had left",
    "retired": "had been set aside for missing rounds",
    "evicted": "had been removed",
}


@dataclass(frozen=True)
class Situation:
    """How a job stands. What is wrong comes first."""

    state: str
    tone: Tone
    causes: tuple[str, ...]
    wait: str
    """For whom it has waited, and how long."""
    activity: str
    remedy: str

    @property
    def sentences(self) -> list[str]:
        return list(filter(None, (*self.causes, self.wait, self.activity, self.remedy)))


def situation(status: JobStatus, now: float, to_look_at: Sequence[str] = ()) -> Situation:
    """The status does not know the sites' results, so `to_look_at` names the sites of concern."""
    causes, activity = tuple(map(sentence, status.problems)), sentence(status.activity)
    remedy = sentence(status.remedy)
    if status.state == "failed":
        resume = "Once that is mended, `fedscaffold job configure` resumes the job."
        remedy = "" if "resume" in activity else resume
        return Situation("Failed", "bad", (activity, *causes), "", "", remedy)
    if status.state == "finished":
        if status.options.tolerance is not None and "has stopped moving" in status.detail:
            # Not "converged": a study also stops when its sites see that it has no optimum.
            activity += " It has stopped moving."
        if to_look_at and not causes:
            causes = (f"Its result may not hold at {names(to_look_at)}.",)
            remedy = "Check the data and the results there before you use the model."
        state = "Finished, with a problem" if causes else "Finished"
        return Situation(state, "warning" if causes else "good", causes, "", activity, remedy)
    state, wait = _STATES[status.state], ""
    is_starting = status.state == "waiting" and not status.options.manual
    away = [name for name, member in status.members.items() if is_starting and not member.present]
    if (awaited := status.waiting_for or away) or is_starting:
        wait = f"Waiting for {names(awaited) or 'sites'}"
        wait += f", for {waited(now - status.since)}." if status.since else "."
    if status.round is not None and "updates that it needs" not in activity:
        activity += f" It has {status.submitted} of {counted(status.invited, 'update')}."
    if busy := [name for name, member in status.members.items() if member.queued]:
        activity += f" Busy with another job: {names(busy)}."
    if status.stalled:
        state = "Waiting for a site" if len(status.waiting_for) == 1 else "Waiting for sites"
    elif causes:
        state += ", with a problem"
    tone: Tone = "warning" if status.stalled or remedy or causes else "busy"
    return Situation(state, tone, causes, wait, activity, remedy)


def sentence(text: str) -> str:
    return text and f"{text[0].upper()}{text[1:].removesuffix('.')}."


def names(all_names: Sequence[str], most: int = 5) -> str:
    rest = len(all_names) - most
    return ", ".join(all_names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def waited(seconds: float) -> str:
    """In whole minutes at least, so that a live page does not change at every look."""
    if seconds < 60:
        return "under a minute"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else duration(seconds)


def algorithm(status: JobStatus) -> str:
    options = status.options
    if options.fixed_members and "site_counts" in options.sums:  # a viewer cannot see the config
        return "Regression study"
    return _ALGORITHMS.get(options.algorithm, options.algorithm)


def method(status: JobStatus) -> str:
    masked = "with" if status.options.secure_aggregation else "without"
    return f"{algorithm(status)}, {masked} masks"


def masks(status: JobStatus) -> str:
    if status.options.secure_aggregation:
        return "Masks are on: the service sees only sums over three sites or more."
    return "Masks are off: the service sees each site's update."


def restart(summary: RoundSummary) -> str:
    why = summary.variates_restarted
    return why and f"the variates started afresh: {why}"


def rounds_done(status: JobStatus) -> str:
    """The rounds that the latest model descends from."""
    planned, lost = status.options.rounds, status.lost_rounds
    of = "of" if status.options.tolerance is None else "of at most"
    text = f"{status.model - lost:,}" + ("" if planned is None else f" {of} {planned:,}")
    return text + (f" (rollbacks took {lost:,})" if lost else "")


def connected(status: JobStatus) -> str:
    return f"{status.present:,} of {status.member_count:,}"


def of_sites(sites: int, members: int) -> str:
    return f"{sites:,} of {counted(max(sites, members), 'site')}"


def which_model(model: int) -> str:
    return f"after round {model:,}" if model else "for the initial model"


def coverage(sites: int, rows: int, members: int) -> str:
    return f"{of_sites(sites, members)} on {counted(rows, 'row')}"


def origin(result: Result, members: int) -> str:
    """The model, the sites and the rows that a figure is from."""
    covers = f", {coverage(result.sites, result.rows, members)}" if result.sites else ""
    return which_model(result.model) + covers


def figure(result: Result, members: int) -> str:
    return f"{number(result.value)} ({result.source}, {origin(result, members)})"


def falls_short(found: Shortfall) -> str:
    text = f"{found.title} is {number(found.value)} {which_model(found.model)}"
    text += f" on {counted(found.rows, 'row')}"
    text += ", little or no better than chance" * found.near_chance
    if found.value != found.typical:
        text += f", while a typical site has {number(found.typical)}"
    return f"{text}."


def absences(summary: RoundSummary) -> Iterator[tuple[str, str]]:
    """Each member that an attempt did not count, and why. Those not sampled are left out."""
    for name, part in summary.participants.items():
        if part.outcome != "counted":
            yield name, WHY_MISSING[part.outcome] + (f": {part.reason}" if part.reason else "")
    for name, why in summary.unavailable.items():
        yield name, WHY_MISSING[why]


def whereabouts(member: MemberStatus, status: JobStatus, is_missing: bool) -> str:
    """Where a member is now, or was when the job ended."""
    has_ended = status.state == "finished"
    if member.state == "evicted":
        return "Removed"
    if member.stopped:
        return "Failed" if member.failure else "Refused the job"
    if member.queued and not has_ended:
        return "Busy with another job"
    if member.state == "invited":
        return "Never joined" if has_ended else "Has not joined"
    if member.state == "retired":
        return "Left" if member.left else "Set aside for missing rounds"
    if is_missing:
        return "Missing"
    if has_ended:
        is_idle = status.model and not (member.counted_rounds or member.evaluates_only)
        return "Never took part" if is_idle else "Done"
    return "Connected" if member.present else "Not connected"


def missing(member: MemberStatus) -> str:
    if member.state == "invited":
        return "It has not joined."
    text = "It is missing"
    if member.state == "retired":
        text = "It missed too many rounds, and is set aside until it returns"
    if member.last_round is not None:
        return f"{text}. It last took part in round {member.last_round:,}."
    return f"{text}." + " No round has had an update from it." * (not member.counted_rounds)


def troubles(member: MemberStatus) -> Iterator[str]:
    """What the site itself has reported."""
    if member.failure:
        yield sentence(FAILURES[member.failure])
    if member.refusals:
        what = "the job" if member.stopped and not member.failure else "something"
        yield f"Its policy refused {what} ({'; '.join(member.refusals)})."
    for kind, text in _FINDINGS.items():
        if columns := [f"“{name}”" for name, found in member.findings.items() if found == kind]:
            subject = "Column {} is" if len(columns) == 1 else "Columns {} are"
            yield f"{subject.format(names(columns, 50))} {text}."

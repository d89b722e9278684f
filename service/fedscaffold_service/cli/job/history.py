"""`job history`: the finished rounds as a table, CSV or JSON."""

import csv
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from fedscaffold import Evaluation, ModelEvaluation, RoundSummary
from fedscaffold._contract.checks import spreadsheet_text
from fedscaffold_service.cli.connecting import Connected, JobName
from fedscaffold_service.cli.output import (
    AsJson,
    byte_size,
    local_time,
    print_json,
    print_table,
    say,
)

Row = dict[str, Any]

_NOT_IN_TABLES = ("opened_at", "closed_at", "delta")


def history(
    coordinator: Connected,
    name: JobName,
    members: Annotated[
        bool, typer.Option("--members", help="A row for each member in each round.")
    ] = False,
    discarded: Annotated[
        bool, typer.Option("--discarded", help="Include the discarded attempts.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job's rounds, with the evaluation of the model that each one made."""
    if as_csv and as_json:
        raise typer.BadParameter("give --csv or --json, not both")
    job = coordinator.job(name)
    rounds, evaluations = job.history(discarded=discarded), job.evaluations()
    if as_json:
        print_json(
            {
                "rounds": [round_as_json(summary) for summary in rounds],
                "evaluations": [
                    dataclasses.asdict(each) | {"examples": each.examples} for each in evaluations
                ],
            }
        )
        return
    by_model = {evaluation.model: evaluation for evaluation in evaluations}
    rows: list[Row] = []
    if 0 in by_model and not any(each.number == 0 and each.discarded is None for each in rounds):
        rows += _evaluator_rows(0, by_model[0].members) if members else [_overall(0, by_model[0])]
    for summary in rounds:
        evaluation = by_model.get(summary.number) if summary.discarded is None else None
        rows += _member_rows(summary, evaluation) if members else [_round_row(summary, evaluation)]
    columns = _MEMBER_COLUMNS if members else _ROUND_COLUMNS
    metrics = sorted({key for row in rows for key in row}.difference(columns), key=_training_first)
    (_print_csv if as_csv else _print_table)([*columns, *metrics], rows)


def round_as_json(summary: RoundSummary) -> Row:
    derived = {name: getattr(summary, name) for name in ("counted", "bytes_down", "bytes_up")}
    return dataclasses.asdict(summary) | derived


def _not_counted(summary: RoundSummary) -> str:
    """Names the members that a round did not count, or counted though they took no step."""
    asked = (
        f"{part.name} {part.outcome}" + (f" ({part.reason})" if part.reason else "")
        for part in summary.participants.values()
        if part.outcome != "counted" or part.reason
    )
    return ", ".join([*asked, *map(" ".join, summary.unavailable.items())])


_ROUND_COLUMNS = (
    *("round", "attempt", "members", "invited", "counted", "opened_at", "closed_at", "seconds"),
    *("bytes_down", "bytes_up", "discarded", "not_counted"),
)
_PART_FIELDS = ("outcome", "examples", "update_norm", "drift", "seconds", "bytes_down", "bytes_up")
_MEMBER_COLUMNS = ("round", "attempt", "member", *_PART_FIELDS, "epsilon", "delta", "reason")


def _round_row(summary: RoundSummary, evaluation: ModelEvaluation | None) -> Row:
    return _overall(summary.number, evaluation) | {
        "attempt": summary.attempt,
        "members": summary.member_count or None,
        "invited": len(summary.participants),
        "counted": len(summary.counted),
        "opened_at": local_time(summary.opened_at),
        "closed_at": local_time(summary.closed_at),
        "seconds": summary.closed_at - summary.opened_at,
        "bytes_down": summary.bytes_down,
        "bytes_up": summary.bytes_up,
        "discarded": summary.discarded,
        "not_counted": _not_counted(summary) or None,
        **({} if summary.rolled_back_to is None else {"rolled_back_to": summary.rolled_back_to}),
        **({"variates_restarted": why} if (why := summary.variates_restarted) else {}),
        **_prefixed("train", summary.metrics),
    }


def _member_rows(summary: RoundSummary, evaluation: ModelEvaluation | None) -> Iterator[Row]:
    results = dict(evaluation.members) if evaluation else {}
    for part in summary.participants.values():
        yield {
            "round": summary.number,
            "attempt": summary.attempt,
            "member": part.name,
            **{column: getattr(part, column) for column in _PART_FIELDS},
            **(dataclasses.asdict(part.privacy) if part.privacy else {}),
            "reason": part.reason or None,
            **_prefixed("train", part.metrics),
            **_results(results.pop(part.name, None)),
        }
    for name, why in summary.unavailable.items():
        row = {"round": summary.number, "attempt": summary.attempt, "member": name, "outcome": why}
        yield row | _results(results.pop(name, None))
    # With sampling, those who evaluate a model are the next round's members.
    yield from _evaluator_rows(summary.number, results)


def _evaluator_rows(model: int, results: Mapping[str, Evaluation]) -> list[Row]:
    return [{"round": model, "member": name} | _results(each) for name, each in results.items()]


def _overall(model: int, evaluation: ModelEvaluation | None) -> Row:
    """An evaluation's columns, with the sites and rows behind all figures and behind odd ones."""
    row = {"round": model} | _results(evaluation)
    if evaluation is None or not evaluation.members:
        return row
    for column, whole, each in (
        ("eval_sites", len(evaluation.members), evaluation.metric_sites),
        ("eval_rows", evaluation.examples, evaluation.metric_examples),
    ):
        row |= {column: whole} | _prefixed(column, {m: n for m, n in each.items() if n != whole})
    return row


def _results(result: Evaluation | ModelEvaluation | None) -> Row:
    if result is None:
        return {}
    loss = {} if result.loss is None else {"loss": result.loss}
    return _prefixed("eval", {**result.metrics, **loss})


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> Row:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _training_first(column: str) -> tuple[bool, str]:
    return not column.startswith("train/"), column


def _print_csv(columns: Sequence[str], rows: Sequence[Row]) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column)) for column in columns] for row in rows)


def _as_text(value: object) -> object:
    return spreadsheet_text(value) if isinstance(value, str) else value


def _print_table(columns: Sequence[str], rows: Sequence[Row]) -> None:
    """Leaves out empty columns, and puts the free text last."""
    if not rows:
        say("No finished rounds yet.")
        return
    used = {key for row in rows for key, value in row.items() if value is not None}
    shown = sorted(
        (column for column in columns if column in used and column not in _NOT_IN_TABLES),
        key=lambda column: column in ("discarded", "not_counted", "reason"),
    )
    print_table(shown, ([_readable(column, row.get(column)) for column in shown] for row in rows))


def _readable(column: str, value: Any) -> object:
    return byte_size(value) if column.startswith("bytes_") and value is not None else value

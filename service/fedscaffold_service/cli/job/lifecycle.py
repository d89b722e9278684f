"""The commands that start, change and end a job, with a flag for each job option."""

import glob
import sys
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from fedscaffold import Coordinator, InvalidOption, InvalidRequest, JobOptions, LimitExceeded
from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.corrected import notice_of
from fedscaffold._contract.manifest import Kinds
from fedscaffold._contract.module_names import is_extra_state, is_loss_weight, is_running_statistic
from fedscaffold._contract.options import FIXED_OPTIONS, OPTIONS
from fedscaffold._contract.words import FEWEST_SITES
from fedscaffold._tooling import manifest_of, max_model_bytes
from fedscaffold_service.cli.access.sites import warn_of_revoked
from fedscaffold_service.cli.connecting import Connected, JobName, MemberName, NamedJob
from fedscaffold_service.cli.exits import FAILED
from fedscaffold_service.cli.job.export import model_choice
from fedscaffold_service.cli.job.model_files import open_model, read_model
from fedscaffold_service.cli.job.model_files.layers import corrected_in_file
from fedscaffold_service.cli.job.model_files.model import Model, ModelFile
from fedscaffold_service.cli.job.status import state_line
from fedscaffold_service.cli.output import counted, say, warn
from fedscaffold_service.cli.parameters import MadeBy, Texts, flag_of, keyword, repeatable

_CHANGEABLE = [name for name in OPTIONS if name not in FIXED_OPTIONS]
Reset = Annotated[Texts, repeatable("OPTION", "Put an option back to its default.")]


def _flag(name: str) -> Parameter:
    """A job option's flag. Its default is None, which tells whether it was typed."""
    row = OPTIONS[name]
    is_switch = row.values.typed_as is bool
    default = ("on" if row.default else "off") if isinstance(row.default, bool) else row.default
    option = typer.Option(
        metavar=row.values.placeholder,
        help=row.help if default in (None, {}) else f"{row.help} Default: {default}.",
        show_default=False,
        # In one table, the column of --no- forms would cut long flags short at 80 characters.
        rich_help_panel="Job switches" if is_switch else "Job options",
    )
    return keyword(name, row.values.typed_as | None, option)


def _typed_options(**flags: Any) -> dict[str, Any]:
    return {
        name: OPTIONS[name].values.from_flag(value, flag_of(name))
        for name, value in flags.items()
        if value is not None
    }


AnyOptions = Annotated[dict[str, Any], MadeBy(_typed_options, [_flag(n) for n in OPTIONS])]
ChangedOptions = Annotated[dict[str, Any], MadeBy(_typed_options, [_flag(n) for n in _CHANGEABLE])]


def create(
    options: AnyOptions,
    coordinator: Connected,
    name: JobName,
    file: Annotated[
        Path | None, typer.Argument(help="The initial model. Sums with --rounds 0 need none.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="The checkpoint's entry with the model.")
    ] = None,
    trainable: Annotated[
        Texts, repeatable("PATTERN", "Tensors to train, whatever the file says.")
    ] = None,
    buffer: Annotated[Texts, repeatable("PATTERN", "Tensors to average and not train.")] = None,
    frozen: Annotated[Texts, repeatable("PATTERN", "Tensors that never change.")] = None,
    tied: Annotated[Texts, repeatable("ALIAS=NAME", "A tensor that shares another's.")] = None,
    local: Annotated[Texts, repeatable("PATTERN", "Tensors that stay on each site.")] = None,
    initial_variates: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where c and each c_i start. Default: 0.")
    ] = None,
    site: Annotated[Texts, repeatable("NAME", "A site that the job waits for.")] = None,
    exist_ok: Annotated[
        bool, typer.Option("--exist-ok", help="Succeed if a job with these tensors exists.")
    ] = False,
) -> None:
    """Create a job from a .safetensors, .npz or PyTorch file, or a save_pretrained folder."""
    if file is None and not (options.get("rounds") == 0 and options.get("sums")):
        raise InvalidRequest("give the model's FILE; only --sums with --rounds 0 needs none")
    opened = open_model(file, key) if file else ModelFile({}, lambda: Model({}))
    given_ties = _aliases(tied or ())
    _check_size(opened, [*(local or ()), *given_ties], coordinator)
    model = opened.read()
    if model.left_out:
        warn(f"the job leaves out {listed(model.left_out)}, which {file} also holds")
    known = model.kinds or _usual_kinds(model)
    aliases = {**model.tied, **given_ties}
    names = {*model.tensors, *aliases}
    local = [pattern for pattern in local or () if pattern not in known.local]
    staying = _matching("--local", local, names)
    buffers = _matching("--buffer", buffer or (), names)
    fixed = _matching("--frozen", frozen or (), names)
    flagged = buffers | fixed | _matching("--trainable", trainable or (), names)
    as_in_file = names - {aliases.get(each, each) for each in flagged}
    for alias, target in aliases.items():
        if (alias in staying) != (target in staying):
            raise InvalidRequest(
                f"{quoted(alias)} is tied to {quoted(target)}, so --local needs both or neither"
            )
    buffers = (buffers | as_in_file.intersection(known.buffers)) - staying
    fixed = (fixed | as_in_file.intersection(known.frozen)) - staying
    variates = read_model(initial_variates).tensors if initial_variates else None
    corrected = corrected_in_file(
        model,
        aliases,
        options,
        buffers=buffers,
        untrained=fixed | staying,
        initial_variates=variates,
        existing=(lambda: coordinator.job(name).status().options) if exist_ok else None,
    )
    job = coordinator.create_job(
        name,
        {each: array for each, array in model.tensors.items() if each not in staying},
        buffers=buffers,
        frozen=fixed,
        tied={alias: target for alias, target in aliases.items() if alias not in staying},
        local=[*known.local, *(glob.escape(each) if each in names else each for each in local)],
        settings=known.settings,
        initial_variates=variates,
        sites=site or (),
        exist_ok=exist_ok,
        **dict(options, corrected=corrected),
    )
    manifest = manifest_of(job)
    kinds = [
        f"{counted(len(specs), f'{kind} tensor')} ({counted(sum(s.size for s in specs), 'value')})"
        for kind in ("trainable", "buffer", "frozen")
        if (specs := [spec for spec in manifest.tensors if spec.kind == kind])
    ]
    if manifest.tied:
        kinds.append(counted(len(manifest.tied), "tied name"))
    if staying:
        kinds.append(counted(len(staying), "local tensor"))
    say(f"Job {job.name} has {', '.join(kinds) or 'no model'}.")
    if corrected and "corrected" not in options and manifest.uncorrected:
        say(f"It {notice_of(corrected)}; --corrected '*' corrects all.")
    if site:
        warn_of_revoked(coordinator, site)
        is_few = len(set(site)) < FEWEST_SITES and "min_clients" not in options
        if is_few and job.status().options.secure_aggregation:
            warn(
                f"masks need {FEWEST_SITES} sites, so the job waits for more; `site add` one, or "
                "create it with --no-secure-aggregation, which shows the service each update"
            )


def configure(options: ChangedOptions, job: NamedJob, reset: Reset = None) -> None:
    """Change a job's options, or resume it.

    A failed job resumes, even with no option given. So does a finished one that gets more rounds.
    """
    job.configure(**_with_defaults(job, options, reset, _CHANGEABLE))
    say(f"Job {job.name} is configured; {state_line(job.status())}.")


def rollback(
    job: NamedJob,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A kept model's number, or best.")],
) -> None:
    """Go on from a copy of a kept model, with fresh variates. It uses up one round."""
    word = model.strip().lower()
    if word != "best" and not word.isdecimal():
        raise InvalidRequest(f"MODEL must be a number or best, not {quoted(model)}")
    made = job.rollback("best" if word == "best" else int(word))
    which = "the best model" if word == "best" else f"model {word}"
    say(f"Model {made} of job {job.name} is a copy of {which}; {state_line(job.status())}.")


def fork(
    options: AnyOptions,
    job: NamedJob,
    new_name: Annotated[str, typer.Argument(metavar="NEW", help="The new job's name.")],
    model: Annotated[
        str, typer.Option(metavar="N|best|average|latest", help="The model to start from.")
    ] = "latest",
    reset: Reset = None,
) -> None:
    """Start a job from one of this job's models, with its sites and any option not given here."""
    forked = job.fork(new_name, model_choice(model), **_with_defaults(job, options, reset, OPTIONS))
    say(f"Job {forked.name} is forked from {job.name}; {state_line(forked.status())}.")


def enroll(
    job: NamedJob,
    member: MemberName,
    examples: Annotated[
        int | None, typer.Option(metavar="N", help="Its weight: the rows of its data.")
    ] = None,
) -> None:
    """Enroll a member ahead of its site, or let an evicted one back in."""
    job.enroll(member, examples=examples)
    say(f"{member} is enrolled in job {job.name}.")


def evict(job: NamedJob, member: MemberName) -> None:
    """Take a member and its variate out of a job until it is enrolled again."""
    job.evict(member)
    say(f"{member} is evicted from job {job.name}.")


def finish(job: NamedJob) -> None:
    """End a job at its latest model, discarding the open round."""
    job.finish()
    say(f"Job {job.name} ends at model {job.status().model}.")


def delete(
    job: NamedJob,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a job with its models, variates and history."""
    if not yes:
        if not sys.stdin.isatty():
            raise InvalidRequest("deleting a job cannot be undone; confirm it with --yes")
        if not typer.confirm(f"Delete job {job.name} with its models and history?"):
            raise typer.Exit(FAILED)
    job.delete()
    say(f"Job {job.name} is deleted.")


def _check_size(file: ModelFile, unsent: Collection[str], coordinator: Coordinator) -> None:
    # The service checks this too, but only once the tensors are in this machine's memory.
    size = sum(
        nbytes
        for name, nbytes in file.sizes.items()
        if not any(name == pattern or fnmatchcase(name, pattern) for pattern in unsent)
    )
    if (most := max_model_bytes(coordinator)) and size > most:
        raise LimitExceeded(
            f"the model's bytes would be {size}; the service's --max-model-bytes is {most}"
        )


def _usual_kinds(model: Model) -> Kinds:
    """The kinds to assume unless an export records them: PyTorch never trains these."""
    buffers = [name for name in model.tensors if is_running_statistic(name) or is_extra_state(name)]
    of_loss = [n for n, array in model.tensors.items() if is_loss_weight(n) and array.ndim < 2]
    return Kinds(buffers=buffers, frozen=of_loss)


def _matching(flag: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        # An exact name comes first, since it may hold brackets.
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matches:
            hint = "; repeat the flag for each pattern" if "," in pattern else ""
            raise InvalidRequest(f"{flag} {quoted(pattern)} matches no tensor in the file{hint}")
        found.update(matches)
    return found


def _aliases(pairs: Iterable[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for pair in pairs:
        alias, _, name = (part.strip() for part in pair.partition("="))
        if not alias or not name:
            raise InvalidRequest(f"--tied takes ALIAS=NAME, not {quoted(pair)}")
        if aliases.setdefault(alias, name) != name:
            raise InvalidRequest(f"--tied gives {quoted(alias)} more than one tensor")
    return aliases


def _with_defaults(
    job: NamedJob, options: dict[str, Any], reset: Texts, known: Collection[str]
) -> dict[str, Any]:
    defaults = dict(_default_of(typed_name, known) for typed_name in reset or ())
    if both := sorted(options.keys() & defaults.keys()):
        raise InvalidOption(f"{flag_of(both[0])} is both set and reset")
    changes = options | defaults
    if "server_learning_rate" in defaults:
        optimizer = changes.get("server_optimizer") or job.status().options.server_optimizer
        if optimizer != "sgd":
            raise InvalidOption(
                f"--server-learning-rate cannot be reset under {optimizer}, since the default of 1 "
                "would wreck the model; give a rate, such as 0.01"
            )
    return changes


def _default_of(typed_name: str, known: Collection[str]) -> tuple[str, Any]:
    name = typed_name.lstrip("-").replace("-", "_")
    if name not in known:
        raise InvalidOption(f"{quoted(typed_name)} is not an option that can be changed")
    return name, getattr(JobOptions(), name)

"""The table of a job's options. The command line's flags and the stored record follow from it.

A new option needs a row in `JobOptions`, a field in coordinator.proto and a run of
scripts/generate-reference.
"""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from fedscaffold._contract import checks
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.sums import checked_shapes, shapes_from_proto, shapes_to_proto
from fedscaffold._contract.words import FEWEST_SITES
from fedscaffold.errors import InvalidOption, InvalidRequest
from fedscaffold.v1 import coordinator_pb2

# Far more than any model needs, and small enough for a status message to list.
_MOST_KEPT_MODELS = 100_000
_MOST_PATTERN_CHARACTERS = 4096
# Whatever copies or prints a status goes through the config by recursion.
_DEEPEST_CONFIG = 64


@dataclass(frozen=True)
class Values:
    """What an option takes. `check` gets a value and the option's name, and gives it cleaned."""

    typed_as: Any
    """On the command line, with `placeholder` in the help."""
    placeholder: str | None
    check: Callable[[Any, str], Any]
    from_flag: Callable[[Any, str], Any] = lambda typed, flag: typed
    """Turns what was typed after a flag into a value for `check`."""


@dataclass(frozen=True)
class Option:
    default: Any
    values: Values
    help: str
    fixed: bool = False
    """It cannot change once the job exists."""


def _option(default: Any, values: Values, text: str, **traits: bool) -> Any:
    metadata = {"option": Option(default, values, text, **traits)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _one_of(*choices: str) -> Values:
    def check(value: Any, name: str) -> str:
        if not isinstance(value, str) or value not in choices:
            wanted = " or ".join(map(repr, choices))
            raise InvalidOption(f"{name} must be {wanted}, not {quoted(value)}")
        return str(value)

    return Values(str, "|".join(choices), check, lambda text, flag: text.strip().lower())


def _count(least: int = 1, most: int = checks.MAX_COUNT) -> Values:
    check = partial(checks.whole_number, least=least, most=most, refusal=InvalidOption)
    return Values(int, "N", check)


def _positive(placeholder: str) -> Values:
    return Values(float, placeholder, partial(checks.positive_number, refusal=InvalidOption))


def _switch(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidOption(f"{name} must be True or False, not {quoted(value)}")
    return bool(value)


def _share(value: Any, name: str) -> float:
    number = checks.real_number(value, name, InvalidOption)
    if not 0 < number <= 1:
        raise InvalidOption(f"{name} must be above 0 and at most 1, not {quoted(value)}")
    return number


def _decay(value: Any, name: str) -> float:
    number = checks.real_number(value, name, InvalidOption)
    if not 0 <= number < 1:
        raise InvalidOption(f"{name} must be at least 0 and below 1, not {quoted(value)}")
    return number


def _patterns(value: Any, name: str) -> tuple[str, ...]:
    try:
        patterns = checks.checked_patterns(value, name)
    except InvalidRequest as error:
        raise InvalidOption(str(error)) from None
    if not patterns:
        raise InvalidOption(f"{name} is empty; to correct no tensor, use algorithm='fedavg'")
    if sum(map(len, patterns)) + len(patterns) > _MOST_PATTERN_CHARACTERS:
        raise InvalidOption(
            f"{name} has more than {_MOST_PATTERN_CHARACTERS} characters; use * for a group"
        )
    return tuple(sorted(set(patterns)))


def _typed_patterns(texts: list[str], flag: str) -> list[str]:
    return [pattern.strip() for text in texts for pattern in text.split(",") if pattern.strip()]


def _metric_and_mode(value: Any, name: str) -> tuple[str, str]:
    match value:
        case (str(metric), "min" | "max" as mode) if metric:
            return checks.checked_name(metric, "metric"), mode
    raise InvalidOption(f"{name} must be (metric, 'min') or (metric, 'max'), not {quoted(value)}")


def _typed_metric_and_mode(text: str, flag: str) -> tuple[str, str]:
    metric, _, mode = (part.strip() for part in text.rpartition(":"))
    if not metric or mode.lower() not in ("min", "max"):
        raise InvalidOption(f"{flag} takes METRIC:min or METRIC:max, not {quoted(text)}")
    return metric, mode.lower()


def _json_object(value: Any, name: str) -> dict[str, Any]:
    text = checks.config_to_json({} if value is None else value, InvalidOption)
    config = checks.config_from_json(text)
    if len(list(checks.json_levels(config))) > _DEEPEST_CONFIG + 1:
        raise InvalidOption(f"{name} is nested more than {_DEEPEST_CONFIG} deep")
    return config


def _program(value: Any, name: str) -> str:
    try:
        return checks.checked_name(value, name)
    except InvalidRequest as error:
        raise InvalidOption(str(error)) from None


def _sum_shapes(value: Any, name: str) -> dict[str, tuple[int, ...]]:
    return checked_shapes({} if value is None else value, refusal=InvalidOption)


def _typed_json(text: str, flag: str) -> dict[str, Any]:
    if not text:  # as from an unset shell variable
        raise InvalidOption(f"{flag} is empty; give '{{}}' for none")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidOption(f"{flag} is not text in this locale; use a UTF-8 one") from None
    return checks.config_from_json(text, InvalidOption)


_SWITCH, _SHARE = Values(bool, None, _switch), Values(float, "SHARE", _share)
_DECAY = Values(float, "BETA", _decay)
_JSON = Values(str, "JSON", _json_object, _typed_json)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options of a job, as `JobStatus.options` reports them. The docs explain each."""

    algorithm: Literal["scaffold", "fedavg"] = _option(
        "scaffold",
        _one_of("scaffold", "fedavg"),
        "How to train. FedAvg keeps no variates.",
        fixed=True,
    )
    weighting: Literal["auto", "examples", "uniform"] = _option(
        "auto",
        _one_of("auto", "examples", "uniform"),
        "How members are weighted. Auto uses their examples if they give any.",
        fixed=True,
    )
    manual: bool = _option(False, _SWITCH, "A coordinator opens and closes each round.", fixed=True)
    warm_start: bool = _option(
        False, _SWITCH, "Add a round 0 that only sets the variates.", fixed=True
    )
    seed: int = _option(0, _count(0, 2**64 - 1), "Seeds the sampling of members.", fixed=True)
    rounds: int | None = _option(
        None, _count(0), "How many to run; 0 only sums or scores. Unset, until you finish the job."
    )
    server_learning_rate: float = _option(1.0, _positive("RATE"), "Scales the mean update.")
    min_clients: int | None = _option(
        None, _count(), "Members needed to start. Unset, all known members, and two at least."
    )
    fraction: float = _option(1.0, _SHARE, "The share of present members that a round asks.")
    quorum: int | None = _option(
        None,
        _count(),
        "Updates a round needs. Unset, all, or a majority in a sampled or timed round.",
    )
    round_timeout: float | None = _option(
        None, _positive("SECONDS"), "When a round with a quorum stops waiting for the rest."
    )
    accept_failures: bool = _option(True, _SWITCH, "Whether a round with a failure counts.")
    max_attempts: int = _option(5, _count(), "Discarded tries at one round before the job fails.")
    presence_timeout: float = _option(
        60.0, _positive("SECONDS"), "How long a member may be silent before it is absent."
    )
    retire_after_rounds: int = _option(
        10, _count(), "Retire a member that misses this many in a row."
    )
    weighted_eval_losses: bool = _option(True, _SWITCH, "Average evaluations by example count.")
    keep_models: int = _option(3, _count(1, _MOST_KEPT_MODELS), "How many recent models to keep.")
    keep_best: tuple[str, Literal["min", "max"]] | None = _option(
        None,
        Values(str, "METRIC:min|max", _metric_and_mode, _typed_metric_and_mode),
        "Also keep the best evaluated model, as in auc:max.",
    )
    max_update_norm: float | None = _option(
        None, _positive("NORM"), "Refuse an update whose change has a larger norm."
    )
    max_variate_norm: float | None = _option(
        None, _positive("NORM"), "Refuse an update whose variate has a larger norm."
    )
    config: dict[str, Any] = _option({}, _JSON, "A JSON object that sites read as round.config.")
    corrected: tuple[str, ...] | None = _option(
        None,
        Values(list[str], "PATTERN", _patterns, _typed_patterns),
        "Keep variates only for these tensors, as in 'head.*'. May be repeated.",
        fixed=True,
    )
    server_momentum: float = _option(0.0, _DECAY, "Momentum of the server's step.")
    server_optimizer: Literal["sgd", "adam", "yogi"] = _option(
        "sgd", _one_of("sgd", "adam", "yogi"), "How the server steps.", fixed=True
    )
    server_beta1: float = _option(0.9, _DECAY, "Decay of Adam's and Yogi's first moment.")
    server_beta2: float = _option(0.99, _DECAY, "Decay of their second moment.")
    server_tau: float = _option(1e-3, _positive("TAU"), "Added to the root of that moment.")
    averaging: float | None = _option(
        None, _SHARE, "Keep an average, in which each new model has this share.", fixed=True
    )
    download_compression: Literal["int8"] | None = _option(
        None, _one_of("int8"), "Round the server's step and c, to shrink downloads.", fixed=True
    )
    sums: dict[str, tuple[int, ...]] = _option(
        {},
        Values(str, "JSON", _sum_shapes, _typed_json),
        "The name and shape of each array that sites give before the job starts.",
        fixed=True,
    )
    min_sum_sites: int = _option(
        3, _count(), "Sites that a total of sums must cover to be shown.", fixed=True
    )
    tolerance: float | None = _option(
        None, _positive("CHANGE"), "End the job once no weight changes by more in a round."
    )
    fixed_members: bool = _option(
        False, _SWITCH, "Only members in the totals train, and rounds need them all.", fixed=True
    )
    program: str | None = _option(
        None,
        Values(str, "NAME", _program),
        "Which of the programs in its policy each site runs.",
        fixed=True,
    )
    secure_aggregation: bool | None = _option(
        None,
        _SWITCH,
        "The service reads only sums over three sites. Unset, on if the service has tokens.",
        fixed=True,
    )


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in dataclasses.fields(JobOptions)}
FIXED_OPTIONS = sorted(name for name, option in OPTIONS.items() if option.fixed)


def with_masks_chosen(options: JobOptions, has_credentials: bool) -> JobOptions:
    """A new job's options, with `secure_aggregation` decided if it was not given."""
    if options.secure_aggregation is not None:
        return options
    is_on = has_credentials and not options.manual and not _too_few_for_masks(options)
    return dataclasses.replace(options, secure_aggregation=is_on)


def _too_few_for_masks(options: JobOptions) -> list[str]:
    names = ("min_clients", "quorum", "min_sum_sites")
    return [name for name in names if (getattr(options, name) or FEWEST_SITES) < FEWEST_SITES]


def with_options(options: JobOptions, changes: Mapping[str, Any]) -> JobOptions:
    """Applies and checks `changes`."""
    before, options = options, dataclasses.replace(options, **checked_values(changes))
    if options.warm_start and options.algorithm == "fedavg":
        raise InvalidOption("warm_start sets variates, and algorithm='fedavg' keeps none")
    if options.corrected and options.algorithm == "fedavg":
        raise InvalidOption("corrected chooses variates, and algorithm='fedavg' keeps none")
    if options.fixed_members and not options.sums:
        raise InvalidOption("fixed_members keeps to the members in the totals, so it needs sums")
    if options.fixed_members and not needs_everyone(options):
        raise InvalidOption(
            "every round of this job needs all the members in its totals (fixed_members), "
            "so it takes no quorum, round_timeout or fraction"
        )
    if options.secure_aggregation and (low := _too_few_for_masks(options)):
        raise InvalidOption(
            f"{low[0]} must be at least {FEWEST_SITES} in a job with secure_aggregation; for fewer "
            "sites, create or fork one with secure_aggregation=False"
        )
    _check_server_optimizer(options, before, changes)
    return options


def check_needs_no_model(options: JobOptions) -> None:
    if options.rounds != 0 or not options.sums:
        raise InvalidRequest(
            "the model has no tensor to train or average; only a job with sums and rounds=0 "
            "needs none"
        )


def needs_everyone(options: JobOptions) -> bool:
    """Whether a round waits for all the members, and not for a quorum of them."""
    return options.quorum is None and options.round_timeout is None and options.fraction == 1


def _check_server_optimizer(
    options: JobOptions, before: JobOptions, changes: Mapping[str, Any]
) -> None:
    name = options.server_optimizer
    if name == "sgd":
        for unused in ("server_beta1", "server_beta2", "server_tau"):
            if unused in changed_options(options):
                raise InvalidOption(f"{unused} is for server_optimizer='adam' or 'yogi', not 'sgd'")
    elif options.server_momentum:
        raise InvalidOption(
            f"server_optimizer={name!r} has its own momentum; "
            "give server_beta1 in place of server_momentum"
        )
    elif name != before.server_optimizer and "server_learning_rate" not in changes:
        raise InvalidOption(
            f"server_optimizer={name!r} needs a server_learning_rate, such as 0.01: each weight "
            "moves by about that much in a round, so the default of 1 would wreck the model"
        )


def checked_values(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Checks each value by itself, since only the service knows the job's other options."""
    checked: dict[str, Any] = {}
    for name, value in changes.items():
        if (option := OPTIONS.get(name)) is None:
            close = difflib.get_close_matches(name[:64], OPTIONS, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidOption(f"there is no option {quoted(name)}{hint}")
        unset = value is None and option.default is None
        checked[name] = None if unset else option.values.check(value, name)
    return checked


def changed_options(options: JobOptions) -> dict[str, Any]:
    """The options that differ from their defaults."""
    return {name: value for name, value in vars(options).items() if value != OPTIONS[name].default}


def proto_field(option: str) -> str:
    return "config_json" if option == "config" else option


def options_to_proto(values: Mapping[str, Any]) -> coordinator_pb2.JobOptions:
    fields = dict(values)
    if "config" in fields:
        fields["config_json"] = checks.config_to_json(fields.pop("config"), InvalidOption)
    if best := fields.get("keep_best"):
        fields["keep_best"] = {"metric": best[0], "mode": best[1]}
    if "sums" in fields:
        fields["sums"] = shapes_to_proto(fields["sums"])
    if patterns := fields.get("corrected"):
        fields["corrected"] = {"patterns": patterns}
    return coordinator_pb2.JobOptions(**fields)


def options_from_proto(message: coordinator_pb2.JobOptions) -> dict[str, Any]:
    """The options that are set. They are not checked, as a newer service may allow more."""
    values = {descriptor.name: value for descriptor, value in message.ListFields()}
    if "config_json" in values:
        values["config"] = checks.config_from_json(values.pop("config_json"), InvalidOption)
    if "keep_best" in values:
        values["keep_best"] = (message.keep_best.metric, message.keep_best.mode)
    if "sums" in values:
        values["sums"] = shapes_from_proto(message.sums)
    if "corrected" in values:
        values["corrected"] = tuple(message.corrected.patterns)
    return values

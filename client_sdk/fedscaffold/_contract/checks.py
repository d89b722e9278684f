"""Checks of the names, numbers and JSON that users pass, and of the extras that they installed."""

import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedscaffold.errors import InvalidRequest, LimitExceeded, MissingExtra

MAX_COUNT = 2**31 - 1
# Whole numbers up to this are exact in the float64 sums that they weigh.
MAX_EXAMPLES = 2**53
MAX_CONFIG_BYTES = 64 * 1024
MAX_REASON_LENGTH = 500
# The longest names still fit in a token, and that in gRPC's 8 KB of metadata.
MAX_NAME_LENGTH = 360
# Spreadsheets run a cell that starts so, and in some locales they split cells at semicolons.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')

# Unicode's other spaces, and the invisible marks of hyphenation and direction in pasted text.
_SPACES = re.compile("[\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_MARKS = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u2060\ufeff]")
# Persian, the Indic scripts and emoji are spelt with these. In Latin, Greek and Cyrillic text they
# do not show.
_JOINERS = "\u200c\u200d"
_UNSEEN_JOINERS = re.compile(f"(^|[\0-\u052f\u1e00-\u1fff])[{_JOINERS}]+")

_NOT_REAL = str | bytes | complex | np.complexfloating

Refusal = type[InvalidRequest]

_log = logging.getLogger("fedscaffold")


def quoted(value: object) -> str:
    """Users' text for a message: escaped, and short enough for a gRPC trailer."""
    text = repr(value)
    return text if len(text) <= 140 else f"{text[:140]}..."


def listed(names: Iterable[object], most: int = 5) -> str:
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(quoted(name) for name in items[:most]) + rest


def ranges(numbers: Iterable[int]) -> str:
    """The numbers as text, such as "2, 7-9"."""
    members = set(numbers)
    firsts = sorted(n for n in members if n - 1 not in members)
    lasts = sorted(n for n in members if n + 1 not in members)
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def printable(text: str) -> str:
    """Free text from another machine, made safe for a terminal or a log."""
    return "".join(c if is_printable(c) else repr(c)[1:-1] for c in text)


def is_printable(text: str) -> bool:
    return text.isprintable() or all(c.isprintable() or c in _JOINERS for c in text)


def canonical_name(name: str) -> str:
    """The one form that a name has, from whichever keyboard or page it came."""
    if name.isascii():
        return name
    name = unicodedata.normalize("NFC", _MARKS.sub("", _SPACES.sub(" ", name)))
    return unicodedata.normalize("NFC", _UNSEEN_JOINERS.sub(r"\1", name))


def spreadsheet_text(text: str) -> str:
    """Text for a cell of a CSV file, which must not run as a formula."""
    return _FORMULA_START.sub(r"\1'", printable(text))


def checked_name(name: object, what: str) -> str:
    """A job's, member's or metric's name, in its canonical form."""
    if not isinstance(name, str) or not (plain := canonical_name(name)):
        raise InvalidRequest(f"the {what} name must be a non-empty string, not {quoted(name)}")
    if len(plain) > MAX_NAME_LENGTH:
        raise LimitExceeded(
            f"the length of the {what} name {quoted(name)} would be {len(plain)}; "
            f"a service's --max-name-length is at most {MAX_NAME_LENGTH}"
        )
    if not is_printable(plain) or plain != plain.strip():
        raise InvalidRequest(
            f"the {what} name {quoted(name)} has an unprintable character, or a space at one end"
        )
    return plain


def checked_patterns(patterns: Iterable[str], option: str) -> tuple[str, ...]:
    if isinstance(patterns, Iterable) and not isinstance(patterns, str):
        patterns = tuple(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise InvalidRequest(
        f"{option} must be a list of patterns such as ['head.*'], not {quoted(patterns)}"
    )


def real_number(value: Any, what: str, refusal: Refusal = InvalidRequest) -> float:
    """A Python or NumPy number, or a scalar tensor, as a float."""
    if not isinstance(value, _NOT_REAL):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise refusal(f"{what} must be a number, not {quoted(value)}")


def positive_number(value: Any, what: str, refusal: Refusal = InvalidRequest) -> float:
    number = real_number(value, what, refusal)
    if isinstance(value, bool) or not 0 < number < math.inf:
        raise refusal(f"{what} must be a finite number above 0, not {quoted(value)}")
    return number


def whole_number(
    value: Any, what: str, least: int, most: int = MAX_COUNT, refusal: Refusal = InvalidRequest
) -> int:
    number = real_number(value, what, refusal)
    if isinstance(value, bool) or not number.is_integer() or not least <= int(value) <= most:
        raise refusal(f"{what} must be a whole number from {least} to {most}, not {quoted(value)}")
    return int(value)


def optional_examples(value: Any, least: int, refusal: Refusal = InvalidRequest) -> int | None:
    return None if value is None else whole_number(value, "examples", least, MAX_EXAMPLES, refusal)


def checked_timeout(timeout: Any, what: str = "timeout") -> float:
    """Seconds, where None is no limit."""
    seconds = math.inf if timeout is None else real_number(timeout, what)
    if not seconds >= 0:
        raise InvalidRequest(f"{what} must be None or at least 0 seconds, not {quoted(timeout)}")
    return seconds


def finite_metrics(
    metrics: Mapping[str, Any] | None, refusal: Refusal = InvalidRequest
) -> dict[str, float]:
    """Leaves out undefined values: a site with one label has no AUC, and must still train."""
    if not isinstance(metrics, Mapping | None):
        raise refusal(f"metrics must map names to numbers, not be {quoted(metrics)}")
    finite = {}
    for name, value in (metrics or {}).items():
        number = real_number(value, f"the metric {quoted(name)}", refusal)
        if math.isfinite(number):
            finite[checked_name(name, "metric")] = number
        else:
            _log.warning("the metric %s is %s, so it is left out", quoted(name), number)
    return finite


def config_to_json(config: object, refusal: Refusal = InvalidRequest) -> str:
    if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
        raise refusal(f"config must map strings to JSON values, not be {quoted(config)}")
    try:
        text = json.dumps(dict(config), allow_nan=False, ensure_ascii=False, default=_plain_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(f"config must hold JSON values only: {error}") from None
    if (size := len(text.encode(errors="backslashreplace"))) > MAX_CONFIG_BYTES:
        raise refusal(f"config takes {size} bytes as JSON; the limit is {MAX_CONFIG_BYTES}")
    return json.dumps(dict(config), default=_plain_value)  # ASCII, as stored configs are


def config_from_json(text: str, refusal: Refusal = InvalidRequest) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise refusal(f"config is not JSON: {error}") from None
    config_to_json(config, refusal)
    return config


def json_levels(value: object) -> Iterator[list[object]]:
    """A JSON value, then the keys and values in it, then those in them, and so on."""
    level = [value]
    while level:
        yield level
        parts = ([*v, *v.values()] if isinstance(v, dict) else v for v in level)
        level = [each for part in parts if isinstance(part, list) for each in part]


def _plain_value(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports that an extra provides, so that a missing one names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name} is not installed; install fedscaffold with its {extra!r} extra, "
            f"for example with pip install '.[{extra}]' in a clone",
            name=error.name,
        ) from error

"""A site's policy: what it refuses to let out, whatever a job asks for."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from fedscaffold._contract.checks import checked_name, listed, quoted, whole_number
from fedscaffold._contract.masks import FINGERPRINT_DIGITS
from fedscaffold.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules that a site enforces itself, before anything leaves it.

    Args:
        min_cell: It stops a study or a refit whose sums would single out fewer pooled rows than
            this, such as those of a category or a class. A refit leaves such a feature out.
        min_rows: It sends no metrics or evaluation of fewer rows. By default that is 10 for a site
            with credentials, and 1 for any other.
        columns: It refuses a study that asks for any other column.
        min_sites: It refuses a job that would show a total or a round of fewer sites.
        programs: The commands that `fedscaffold site run` may start, each as a list of words, by
            the name that a job gives as its `program`.
        secure_aggregation: With True, it refuses a job without masks.
        peers: The other sites' fingerprints. It refuses a job without masks, and masks shared with
            any other key.
    """

    min_cell: int = 5
    min_rows: int | None = None
    columns: Collection[str] | None = None
    min_sites: int = 1
    programs: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    secure_aggregation: bool = False
    peers: Collection[str] | None = None

    def __post_init__(self) -> None:
        for name in ("min_cell", "min_sites", *(() if self.min_rows is None else ["min_rows"])):
            object.__setattr__(self, name, whole_number(getattr(self, name), name, 1))
        if (columns := self.columns) is not None:
            is_list = isinstance(columns, Collection) and not isinstance(columns, str)
            if not (is_list and all(isinstance(name, str) for name in columns)):
                raise InvalidRequest(f"columns must be a list of names, not {quoted(columns)}")
            object.__setattr__(self, "columns", tuple(columns))
        object.__setattr__(self, "programs", _checked_programs(self.programs))
        if not isinstance(wanted := self.secure_aggregation, bool):
            raise InvalidRequest(f"secure_aggregation must be True or False, not {quoted(wanted)}")
        if (peers := self.peers) is not None:
            if not isinstance(peers, Collection) or isinstance(peers, str):
                raise InvalidRequest(f"peers must be a list of fingerprints, not {quoted(peers)}")
            object.__setattr__(self, "peers", tuple(map(_fingerprint, peers)))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the same keys from TOML. It refuses any other key, which would protect nothing."""
        try:
            text = Path(path).expanduser().read_text(encoding="utf-8-sig")
            if not text.strip():  # as a failed copy leaves it, or an editor while it saves
                raise InvalidRequest("it is empty; for the defaults, write a comment in it")
            values = tomllib.loads(text)
            if unknown := [key for key in values if key not in RULES]:
                close = difflib.get_close_matches(unknown[0].lower(), RULES, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the rules are {listed(RULES)}"
                raise InvalidRequest(f"there is no rule {quoted(unknown[0])}; {hint}")
            return cls(**values)
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"cannot read the policy in {path}: {error}") from None


def _checked_programs(programs: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(programs, Mapping):
        raise InvalidRequest(f"programs must map names to commands, not be {quoted(programs)}")
    for name, words in programs.items():
        if name in RULES:  # in TOML, it would silently protect nothing
            raise InvalidRequest(f"{name} is a rule, so it must come before [programs]")
        is_list = isinstance(words, list | tuple) and all(isinstance(w, str) for w in words)
        if not (is_list and words):
            raise InvalidRequest(
                f'the program {quoted(name)} must be a list of words, such as ["python", '
                f'"train.py"], not {quoted(words)}'
            )
    return {checked_name(name, "program"): tuple(words) for name, words in programs.items()}


def _fingerprint(text: object) -> str:
    """People copy one in either case, and with spaces or colons between its digits."""
    digits = re.sub(r"[\s:-]", "", text).lower() if isinstance(text, str) else ""
    if not re.fullmatch(f"[0-9a-f]{{{FINGERPRINT_DIGITS}}}", digits):
        raise InvalidRequest(
            f"peers holds {quoted(text)}, not the {FINGERPRINT_DIGITS} hex digits that "
            "`fedscaffold site fingerprint` prints"
        )
    return digits


RULES = tuple(each.name for each in fields(Policy))

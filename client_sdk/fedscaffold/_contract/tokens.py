"""A bearer token, as users pass it. No message here quotes one, or a path that may be one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from fedscaffold.errors import InvalidRequest

Token = str | os.PathLike[str]

MAX_TOKEN_LENGTH = 4096
NO_JOB = ""
"""Stands for the job in the credentials of an identity, which serve every job that admits it."""
_BEARER = re.compile(r"[A-Za-z0-9._~+/=-]+")


@dataclass(frozen=True)
class MemberRef:
    """Whom a site's credentials admit."""

    job: str
    member: str


def read_token(token: Token) -> str:
    """The token as text. A `str` is the token itself, and a `Path` names a file that holds it."""
    where = "the token"
    if isinstance(token, os.PathLike):
        path = Path(token).expanduser()
        # The commonest slip with --token-file is to give it the token.
        named = "" if str(path).startswith("fedscaffold-") else f" {str(path)!r}"
        where = f"the token file{named}"
        try:
            token = path.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise InvalidRequest(f"cannot read {where}: {error.strerror}") from None
    elif isinstance(token, str) and os.path.isfile(token):
        raise InvalidRequest("the token is the name of a file; to read it, pass a pathlib.Path")
    if not isinstance(token, str):
        raise InvalidRequest(f"the token must be a str or a Path, not a {type(token).__name__}")
    if not (token := token.strip()):
        raise InvalidRequest(f"{where} is empty")
    if len(token) > MAX_TOKEN_LENGTH or not _BEARER.fullmatch(token):
        raise InvalidRequest(
            f"{where} must be one word of letters, digits and ._~+/=- in plain UTF-8, "
            "with no quotes around it"
        )
    return token

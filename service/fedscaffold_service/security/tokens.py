"""Makes and checks tokens.

A site's token carries its name, and its job unless it is an identity's, so it can be checked before
any request is read. A token holds 256 random bits, so a plain hash is enough to store it.
"""

import hashlib
import hmac
import logging
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from pathlib import Path
from typing import Literal

from fedscaffold._contract.checks import is_printable
from fedscaffold._contract.credentials import MemberRef, Token, read_token
from fedscaffold.errors import InvalidRequest

Role = Literal["admin", "viewer"]

_MIN_ROLE_TOKEN_LENGTH = 32
_SITE_TOKEN = re.compile(r"fedscaffold-site\.([\w-]*)\.([\w-]+)\.[\w-]{43}", re.ASCII)

_log = logging.getLogger("fedscaffold.service")


def new_role_token(role: Role) -> str:
    return f"fedscaffold-{role}.{secrets.token_urlsafe(32)}"


def new_site_token(site: MemberRef) -> str:
    """A new token for a member or, with `NO_JOB`, for an identity."""
    names = (urlsafe_b64encode(n.encode()).decode().rstrip("=") for n in (site.job, site.member))
    return ".".join(("fedscaffold-site", *names, secrets.token_urlsafe(32)))


def claimed_site(token: str) -> MemberRef | None:
    """Whose token this says that it is. Only `matches` proves it."""
    if (parts := _SITE_TOKEN.fullmatch(token)) is None:
        return None
    try:
        site = MemberRef(*(urlsafe_b64decode(f"{part}==").decode() for part in parts.groups()))
    except ValueError:
        return None
    return site if is_printable(site.job + site.member) else None


def hash_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def matches(token_hash: str, stored_hash: str | None) -> bool:
    return stored_hash is not None and hmac.compare_digest(token_hash, stored_hash)


class RoleToken:
    """The admin's or the viewer's token. One in a file can be replaced while the service runs.

    An `optional` file may be missing, and appear later.
    """

    def __init__(self, role: Role, source: Token, *, optional: bool = False) -> None:
        self.role = role
        self._source = source if not isinstance(source, str) else None
        self.hash: str | None = None
        try:
            self.hash = _role_hash(role, source)
        except InvalidRequest as error:
            if not optional:
                raise
            if Path(source).exists():
                self._report(error)

    def matches(self, token_hash: str) -> bool:
        return matches(token_hash, self.hash)

    def reload(self) -> bool:
        """Rereads the file, and says if it changed. While it is unusable, nobody has the role."""
        if self._source is None:
            return False
        before = self.hash
        try:
            self.hash = _role_hash(self.role, self._source)
        except InvalidRequest as error:
            self.hash = None
            if before is not None:
                self._report(error)
        return self.hash != before

    def _report(self, error: InvalidRequest) -> None:
        _log.error("no %s token is accepted for now: %s", self.role, error)


def _role_hash(role: Role, source: Token) -> str:
    token = read_token(source)
    if len(token) < _MIN_ROLE_TOKEN_LENGTH or claimed_site(token):
        raise InvalidRequest(
            f"the {role} token must have {_MIN_ROLE_TOKEN_LENGTH} characters at least, "
            "and not be a site's; `fedscaffold init` or `openssl rand -hex 32` makes one"
        )
    return hash_of(token)

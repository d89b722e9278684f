"""The dashboard's password, and who has given it."""

import asyncio
import hmac
import re
import secrets
import time
import unicodedata
from collections.abc import Callable
from hashlib import sha256

from fedscaffold import InvalidRequest

_LOGIN_SECONDS = 12 * 3600
_SHORTEST_PASSWORD, _LONGEST_PASSWORD = 12, 256
_PAUSE_AFTER_REFUSAL = 1.0


class Logins:
    """The browsers that have logged in. They are kept in memory, so a restart logs all out."""

    def __init__(self, password: str, clock: Callable[[], float] = time.time) -> None:
        plain = _plain(password)
        if not (_SHORTEST_PASSWORD <= len(plain) <= _LONGEST_PASSWORD and plain.isprintable()):
            raise InvalidRequest(
                f"the dashboard's password must be one line of {_SHORTEST_PASSWORD} to "
                f"{_LONGEST_PASSWORD} characters, none of them a tab or invisible; "
                "it comes from --password-file or FEDSCAFFOLD_DASHBOARD_PASSWORD"
            )
        self._password, self._clock = _hashed(password), clock
        self._expiry: dict[bytes, float] = {}
        self._one_at_a_time = asyncio.Lock()

    async def log_in(self, password: str) -> str | None:
        """The cookie's value. A wrong password holds up every attempt, which limits guessing."""
        async with self._one_at_a_time:
            if not hmac.compare_digest(_hashed(password), self._password):
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
                return None
        now = self._clock()
        cookie = f"{now + _LOGIN_SECONDS:.0f}.{secrets.token_urlsafe(32)}"
        self._expiry = {key: end for key, end in self._expiry.items() if end > now}
        self._expiry[_hashed(cookie)] = now + _LOGIN_SECONDS
        return cookie

    def admits(self, cookie: str) -> bool:
        return self._expiry.get(_hashed(cookie), 0) > self._clock()

    def why_out(self, cookie: str) -> str:
        """Why a browser that had logged in must do so again."""
        if not (end := re.match(r"\d{1,12}(?=\.)", cookie)):
            return ""
        if int(end[0]) <= self._clock() + 1:
            return f"Your login has ended, since one lasts {_LOGIN_SECONDS // 3600} hours."
        return "The dashboard was restarted, which ends every login."

    def log_out(self, cookie: str) -> None:
        self._expiry.pop(_hashed(cookie), None)


def _plain(secret: str) -> str:
    """A secret, however a keyboard composes an accent or a space, and without a paste's spaces."""
    return unicodedata.normalize("NFKC", secret).strip()


def _hashed(secret: str) -> bytes:
    return sha256(_plain(secret).encode(errors="replace")).digest()

"""The dashboard's password, and who has given it."""

import asyncio
import hmac
import secrets
import time
import unicodedata
from collections.abc import Callable
from hashlib import sha256

from fedscaffold import InvalidRequest

LOGIN_SECONDS = 12 * 3600
_SHORTEST_PASSWORD = 12
_PAUSE_AFTER_REFUSAL = 1.0


class Logins:
    """The browsers that have logged in. They are kept in memory, so a restart logs all out."""

    def __init__(self, password: str, clock: Callable[[], float] = time.time) -> None:
        if len(password.strip()) < _SHORTEST_PASSWORD:
            raise InvalidRequest(
                f"the dashboard's password must have {_SHORTEST_PASSWORD} characters at least; "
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
        now, cookie = self._clock(), secrets.token_urlsafe(32)
        self._expiry = {key: end for key, end in self._expiry.items() if end > now}
        self._expiry[_hashed(cookie)] = now + LOGIN_SECONDS
        return cookie

    def admits(self, cookie: str) -> bool:
        return self._expiry.get(_hashed(cookie), 0) > self._clock()

    def log_out(self, cookie: str) -> None:
        self._expiry.pop(_hashed(cookie), None)


def _hashed(secret: str) -> bytes:
    """A secret's hash, however a keyboard composes an accent, and without a paste's spaces."""
    return sha256(unicodedata.normalize("NFC", secret.strip()).encode(errors="replace")).digest()

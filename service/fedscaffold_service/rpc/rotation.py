"""Keeps a running service's certificate and tokens in step with their files."""

import asyncio
import logging
from concurrent.futures import Executor
from datetime import UTC, datetime, timedelta

from fedscaffold.errors import InvalidRequest
from fedscaffold_service.jobs.tasks import in_thread
from fedscaffold_service.monitoring.audit import AuditTrail
from fedscaffold_service.rpc.admission import Admission
from fedscaffold_service.security.server_tls import ServerTLS
from fedscaffold_service.security.tokens import RoleToken
from fedscaffold_service.settings import Protection

_PAUSE_SECONDS = 0.5
_WARN_WITHIN = timedelta(days=30)

_log = logging.getLogger("fedscaffold.service")


class Credentials:
    def __init__(self, protection: Protection) -> None:
        token, certificate, key = protection.admin_token, protection.certificate, protection.key
        self.admin = None if token is None else RoleToken("admin", token)
        self.viewer = None
        if self.admin is not None and (source := protection.viewer_token) is not None:
            self.viewer = RoleToken("viewer", source, optional=protection.viewer_is_optional)
            if self.viewer.hash == self.admin.hash:
                raise InvalidRequest("the viewer token must differ from the admin token")
        self.tls = None
        if certificate is not None and key is not None:
            self.tls = ServerTLS(certificate, key, protection.client_ca)
        self._warn_at = datetime.now(UTC)

    async def follow(self, admission: Admission, audit: AuditTrail, threads: Executor) -> None:
        while self.admin or self.tls:
            try:
                await self._reload(admission, audit, threads)
            except Exception:
                _log.exception("cannot reread the credentials")
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _reload(self, admission: Admission, audit: AuditTrail, threads: Executor) -> None:
        for token in filter(None, (self.admin, self.viewer)):
            if await in_thread(threads, token.reload):
                await admission.review(None)
                await audit.record(f"{token.role}_token_changed")
        if self.tls is not None and await in_thread(threads, self.tls.reload):
            await audit.record("certificate_changed", expires=self.tls.expires.isoformat())
        now = datetime.now(UTC)
        if self.tls and now >= max(self._warn_at, self.tls.expires - _WARN_WITHIN):
            self._warn_at = now + timedelta(days=1)
            _log.warning("the server certificate ends on %s; renew it", self.tls.expires.date())

"""The dashboard's addresses, and the checks that every request passes."""

import logging
import re
from collections.abc import Awaitable, Callable, Collection
from hashlib import sha256
from urllib.parse import parse_qs

from fedscaffold import FedScaffoldError, ServiceUnavailable, Unauthenticated
from fedscaffold._contract.address import Address
from fedscaffold._contract.checks import needs_extra
from fedscaffold_service.report.dashboard.login import Logins
from fedscaffold_service.report.dashboard.updates import Updates
from fedscaffold_service.report.dashboard.viewer import PageChoice, Viewer
from fedscaffold_service.report.job_pages import Focus
from fedscaffold_service.report.page import content_policy, own_script, render, scripts
from fedscaffold_service.security.own_user import OwnUser

with needs_extra("dashboard"):
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.base import BaseHTTPMiddleware
    from starlette.middleware.gzip import GZipMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
    from starlette.routing import Route

_HEADERS = {
    "Content-Security-Policy": content_policy("'self'")
    + "; connect-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+?)\.?)(?::\d+)?")
_LONGEST_FORM = 4096
# The cookie outlives its login, so that the form can say why it has come back.
_COOKIE_SECONDS = 30 * 86400
_ANOTHER_USER = (
    "This dashboard has no password, so it answers only the user of its machine who started it. "
    "Open it as that user, or start it with --password-file, or with --insecure to let every "
    "user in."
)
_TOKEN_REFUSED = (
    "The training service no longer takes the dashboard's token. If that was rotated, the "
    "dashboard's operator must give it the new one."
)

_log = logging.getLogger("fedscaffold")


class Dashboard:
    """The web application. Callers must use one of `hosts`, and pass any `logins` and `only`."""

    def __init__(
        self, viewer: Viewer, hosts: Collection[str], logins: Logins | None, only: OwnUser | None
    ) -> None:
        self._viewer, self._hosts, self._logins, self._only = viewer, hosts, logins, only
        self._updates = Updates()
        self._outage: str | None = None
        # A hash in its name lets a browser keep a script until an upgrade changes it.
        self._scripts = {
            f"{sha256(text.encode()).hexdigest()[:12]}-{name}": text
            for name, text in {**scripts(), "live.js": own_script("live.js")}.items()
        }
        self.application = Starlette(
            routes=[
                Route("/", self._front),
                Route("/", self._log_in, methods=["POST"]),
                Route("/logout", self._log_out, methods=["POST"]),
                Route("/updates", self._update),
                Route("/scripts/{name}", self._script),
            ],
            middleware=[
                Middleware(BaseHTTPMiddleware, dispatch=self._guard),
                Middleware(GZipMiddleware, compresslevel=4),
            ],
        )

    async def _guard(
        self, request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """Checks the user and the host, since another site can point its name at this address."""
        host = _HOST.fullmatch(request.headers.get("host", "").lower())
        if not await self._allows_user(request):
            response = Response(_ANOTHER_USER, 403, media_type="text/plain")
        elif host and goes_by(host[1] or host[2], self._hosts):
            response = await proceed(request)
        else:
            text = "The dashboard does not go by this name. Its operator can add it with --host."
            response = Response(text, 400, media_type="text/plain")
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _allows_user(self, request: Request) -> bool:
        if self._only is None:
            return True
        client, server = request.scope["client"], request.scope["server"]
        return bool(client and server) and await self._only.owns(Address(*client), Address(*server))

    def _admits(self, request: Request) -> bool:
        return self._logins is None or self._logins.admits(_cookie_of(request))

    def _front(self, request: Request) -> Response:
        if self._logins and not self._admits(request):
            reason = self._logins.why_out(_cookie_of(request))
            return HTMLResponse(render("login.html", reason=reason))
        addresses = [f"scripts/{name}" for name in self._scripts]
        logged_in = self._logins is not None
        return HTMLResponse(render("live.html", scripts=addresses, logged_in=logged_in))

    async def _log_in(self, request: Request) -> Response:
        response = RedirectResponse(f"./?{request.url.query}".removesuffix("?"), 303)
        if self._logins is None:
            return response
        form = b""
        async for chunk in request.stream():
            if len(form := form + chunk) > _LONGEST_FORM:
                return Response("That is too long for a password.", 413, media_type="text/plain")
        password = parse_qs(form.decode(errors="replace")).get("password", [""])[0]
        if (cookie := await self._logins.log_in(password)) is None:
            _log.warning("a wrong password came from %s", request.client and request.client.host)
            return HTMLResponse(render("login.html", reason="That is not the password."), 403)
        secure = request.url.scheme == "https"
        name = _cookie_name(request)
        response.set_cookie(name, cookie, _COOKIE_SECONDS, secure=secure, httponly=True)
        return response

    async def _log_out(self, request: Request) -> Response:
        if self._logins is not None:
            self._logins.log_out(_cookie_of(request))
        response = RedirectResponse("./", 303)
        response.delete_cookie(_cookie_name(request))
        return response

    def _script(self, request: Request) -> Response:
        if not self._admits(request):
            return Response(status_code=401)
        if (text := self._scripts.get(request.path_params["name"])) is None:
            return Response(status_code=404)
        lasting = {"Cache-Control": "private, max-age=31536000, immutable"}
        return Response(text, media_type="text/javascript", headers=lasting)

    def _update(self, request: Request) -> Response:
        if not self._admits(request):
            return Response(status_code=401)
        query = request.query_params
        have, last = query.get("have", ""), query.get("last", "")
        focus = Focus(query.get("site"), int(last) if re.fullmatch(r"\d{1,18}", last) else None)
        choice = PageChoice(query.get("job"), focus, tuple(query.getlist("compare")))
        try:
            page = self._viewer.page(choice)
        except FedScaffoldError as error:
            if self._outage != str(error):
                _log.warning("%s", error)
            self._outage = str(error)
            outage = f"The dashboard cannot read from the training service: {error}."
            if isinstance(error, ServiceUnavailable):
                outage = "The training service is not answering."
            elif isinstance(error, Unauthenticated):
                outage = _TOKEN_REFUSED
            return JSONResponse({"outage": outage}, 503)
        self._outage = None
        return Response(self._updates.since(have, page), media_type="application/json")


def goes_by(host: str, names: Collection[str]) -> bool:
    """Whether the host is one of the names, where `*.` stands for one label."""
    return host in names or f"*.{host.partition('.')[2]}" in names


def _cookie_name(request: Request) -> str:
    """A name with the port in it, since cookies ignore the port and a machine may have several."""
    return f"fedscaffold-{request.scope['server'][1]}"


def _cookie_of(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")

"""`dashboard`: from its flags to a running web server."""

import dataclasses
import logging
import os
import socket
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from fedscaffold import Coordinator, InvalidRequest, ServiceUnavailable, Unauthenticated
from fedscaffold._contract.address import Address
from fedscaffold._contract.checks import listed, needs_extra
from fedscaffold._contract.credentials import read_certificates, read_key_pair, read_token
from fedscaffold_service.cli.connecting import Access
from fedscaffold_service.cli.parameters import Texts
from fedscaffold_service.monitoring.logs import configure_logging
from fedscaffold_service.report.dashboard.login import Logins
from fedscaffold_service.report.dashboard.viewer import PageChoice, Viewer
from fedscaffold_service.security.own_user import own_user

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DRAIN_SECONDS = 5

_log = logging.getLogger("fedscaffold")


def _option(flag: str, metavar: str | None, text: str) -> Any:
    # `serve` has flags of the same names, and must not share their variables.
    variable = f"FEDSCAFFOLD_DASHBOARD_{flag.upper().replace('-', '_')}"
    return typer.Option(f"--{flag}", metavar=metavar, help=text, envvar=variable)


@dataclass(frozen=True, kw_only=True)
class WebOptions:
    listen: Annotated[str, _option("listen", "HOST:PORT", "Port 0 picks a free one.")] = (
        "127.0.0.1:8050"
    )
    host: Annotated[
        Texts, _option("host", "NAME", "A DNS name or IP address that browsers use. Repeatable.")
    ] = None
    password_file: Annotated[
        Path | None,
        _option("password-file", "FILE", "Holds it; or set FEDSCAFFOLD_DASHBOARD_PASSWORD."),
    ] = None
    tls_cert: Annotated[
        Path | None, _option("tls-cert", "FILE", "The certificate chain that browsers see.")
    ] = None
    tls_key: Annotated[Path | None, _option("tls-key", "FILE", "Its private key.")] = None
    insecure: Annotated[
        bool, _option("insecure", None, "Serve this machine's other users without a password.")
    ] = False

    def hosts(self, listen: Address, certificate: Path | None) -> set[str]:
        """The names that browsers may use. Other machines can use any that the certificate has."""
        from cryptography.x509 import load_pem_x509_certificate

        from fedscaffold_service.report.dashboard.web import goes_by
        from fedscaffold_service.security.certificates import checked_host, hosts_of

        parts = (part for entry in self.host or () for part in entry.split(",") if part.strip())
        given = set(map(checked_host, parts))
        if certificate is not None:
            pem = read_certificates(certificate, "the dashboard certificate")
            certified = {name.lower() for name in hosts_of(load_pem_x509_certificate(pem))}
            if lacking := sorted(host for host in given if not goes_by(host, certified)):
                raise InvalidRequest(
                    f"browsers would refuse {certificate} at {listed(lacking)}, since it is for "
                    f"{listed(sorted(certified)) or 'no name'}; mend --host, or give --tls-cert"
                )
            given |= set() if listen.is_loopback else certified
        return {*given, checked_host(listen.host), *_LOOPBACK} - {"0.0.0.0", "::"}

    def logins(self, *, required: bool) -> Logins | None:
        password = os.environ.get("FEDSCAFFOLD_DASHBOARD_PASSWORD")
        if self.password_file is not None:
            try:
                password = self.password_file.expanduser().read_text("utf-8-sig")
            except UnicodeError:
                raise InvalidRequest(f"{self.password_file} must be saved as UTF-8") from None
        if password is None and required:
            raise InvalidRequest(
                "the dashboard needs a password when the service needs tokens or other machines "
                "can reach it; give --password-file, or set FEDSCAFFOLD_DASHBOARD_PASSWORD"
            )
        return None if password is None else Logins(password)

    def key_pair(self, listen: Address, access: Access) -> tuple[Path, Path] | tuple[None, None]:
        certificate, key = self.tls_cert, self.tls_key
        if (certificate is None) != (key is None):
            raise InvalidRequest("--tls-cert and --tls-key must be given together")
        if certificate is None or key is None:
            if listen.is_loopback:
                return None, None
            if (directory := access.directory) is None or not directory.server_key.exists():
                raise InvalidRequest(
                    f"other machines can reach {listen}, so the dashboard needs TLS; give "
                    "--tls-cert and --tls-key, or --credentials with server.crt and server.key"
                )
            certificate, key = directory.server_certificate, directory.server_key
        read_key_pair(certificate, key, "dashboard")
        return certificate.expanduser(), key.expanduser()


def dashboard(web: WebOptions, access: Access) -> None:
    """Serve a live, read-only web page of the jobs, until SIGTERM or Ctrl-C."""
    with needs_extra("dashboard"):
        import uvicorn
    from fedscaffold_service.report.dashboard.web import Dashboard

    listen, access = Address.parse(web.listen, listening=True), _as_viewer(access)
    certificate, key = web.key_pair(listen, access)
    hosts = web.hosts(listen, certificate)
    private = listen.is_loopback and all(Address(host, 0).is_loopback for host in hosts)
    logins = web.logins(required=access.token() is not None or not private)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with (
        closing(Viewer(lambda: _coordinator(access))) as viewer,
        nullcontext() if logins or web.insecure else own_user() as only,
    ):
        warnings = _check_connection(viewer, access)
        if not listen.is_loopback and hosts == set(_LOOPBACK):
            warnings.append("the certificate has no name by which other machines could come")
        if web.insecure and logins is None:
            warnings.append("every user of this machine can read the dashboard")
        config = uvicorn.Config(
            Dashboard(viewer, hosts, logins, only).application,
            # Otherwise X-Forwarded-For could name another user's connection as the caller's.
            proxy_headers=only is None,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        with socket.create_server((listen.host, listen.port), family=family) as listener:
            configure_logging(as_json=False, level="info")
            for warning in warnings:
                _log.warning("%s", warning)
            bound = Address(listen.host, listener.getsockname()[1])
            print(f"listening on http{'s' if key else ''}://{bound}/", flush=True)
            uvicorn.Server(config).run([listener])


def _as_viewer(access: Access) -> Access:
    """A credentials directory may hold the admin token too, which the dashboard has no use for."""
    if (directory := access.directory) is None or access.token() != directory.admin_token:
        return access
    if not directory.viewer_token.exists():
        raise InvalidRequest(f"{directory.viewer_token} is missing; `fedscaffold init` makes it")
    return dataclasses.replace(access, token_file=access.token_file or directory.viewer_token)


def _coordinator(access: Access) -> Coordinator:
    token, tls = access.token(), access.transport()
    return Coordinator(access.address, token=token, tls=tls, retry_timeout=0)


def _check_connection(viewer: Viewer, access: Access) -> list[str]:
    """Wrong credentials stop the command. A service that is down only earns a warning."""
    token, warnings = access.token(), []
    if token is not None and read_token(token).startswith("fedscaffold-admin."):
        warnings.append("the dashboard was given the admin token; the viewer token is enough")
    try:
        viewer.page(PageChoice())
    except ServiceUnavailable as error:
        warnings.append(f"{error}; the page will say so until it answers")
    except Unauthenticated as error:
        raise Unauthenticated(
            f"{error}; give the viewer token with --credentials or --token-file"
        ) from None
    return warnings

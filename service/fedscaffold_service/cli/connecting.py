"""The options with which a command reaches the service. None takes a secret as its value."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Concatenate

import typer

from fedscaffold import TLS, Coordinator
from fedscaffold._address import DEFAULT_ADDRESS
from fedscaffold._token import Token
from fedscaffold.errors import InvalidRequest, Unauthenticated
from fedscaffold_service.security.directory import CredentialsDirectory

_FIRST_ANSWER_SECONDS = 5.0
# Long enough for a restart of the service, which `job watch` should outlive.
_OUTAGE_SECONDS = 60.0


def setting(flag: str, metavar: str | None, text: str) -> Any:
    """An option whose variable is its flag's name after FEDSCAFFOLD_."""
    variable = f"FEDSCAFFOLD_{flag.removeprefix('--').replace('-', '_').upper()}"
    return typer.Option(flag, envvar=variable, metavar=metavar, help=text)


@dataclass(frozen=True, kw_only=True)
class Access:
    address: Annotated[
        str, setting("--address", "HOST:PORT", "The service, or its replicas with commas between.")
    ] = DEFAULT_ADDRESS
    credentials: Annotated[
        Path | None,
        setting("--credentials", "DIR", "Take the CA and the admin token from `init`'s directory."),
    ] = None
    token_file: Annotated[
        Path | None,
        setting("--token-file", "FILE", "Holds the token; or put it in FEDSCAFFOLD_TOKEN."),
    ] = None
    tls: Annotated[bool, setting("--tls", None, "Use TLS, and trust the system's roots.")] = False
    tls_ca: Annotated[Path | None, setting("--tls-ca", "FILE", "Use TLS, and trust this CA.")] = (
        None
    )
    client_cert: Annotated[
        Path | None, setting("--client-cert", "FILE", "The certificate for mutual TLS.")
    ] = None
    client_key: Annotated[Path | None, setting("--client-key", "FILE", "Its private key.")] = None

    @property
    def directory(self) -> CredentialsDirectory | None:
        return None if self.credentials is None else CredentialsDirectory.existing(self.credentials)

    def token(self) -> Token | None:
        given: Token | None = self.token_file or os.environ.get("FEDSCAFFOLD_TOKEN") or None
        if given is None and self.directory is not None:
            return self.directory.admin_token
        return given

    def transport(self) -> TLS | None:
        ca, certificate, key = self.tls_ca, self.client_cert, self.client_key
        if (directory := self.directory) is not None:
            ca = ca or (None if self.tls else directory.ca)
            if certificate is None and key is None and directory.admin_key.exists():
                certificate, key = directory.admin_certificate, directory.admin_key
        if (certificate is None) != (key is None):
            raise InvalidRequest("--client-cert and --client-key must be given together")
        return TLS(ca=ca, certificate=certificate, key=key) if self.tls or ca or key else None

    @contextmanager
    def coordinator(self) -> Iterator[Coordinator]:
        token, tls = self.token(), self.transport()
        with Coordinator(self.address, token=token, tls=tls, retry_timeout=0) as coordinator:
            coordinator._connection.ping(_FIRST_ANSWER_SECONDS)
            coordinator._connection.retry_timeout = _OUTAGE_SECONDS
            try:
                yield coordinator
            except Unauthenticated as error:
                if token is not None:
                    raise
                raise Unauthenticated(
                    f"{error}; give --credentials or --token-file, or set FEDSCAFFOLD_TOKEN"
                ) from None


def with_access(command: Callable[Concatenate[Access, ...], None]) -> Callable[..., None]:
    """Replaces a command's first parameter, an `Access`, with the options that make one."""
    shared = inspect.signature(Access).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(Access(**{name: arguments.pop(name) for name in shared}), **arguments)

    own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]
    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def connected(command: Callable[Concatenate[Coordinator, ...], None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a `Coordinator`, with the options that open one."""

    @functools.wraps(command)
    def run(access: Access, /, **arguments: Any) -> None:
        with access.coordinator() as coordinator:
            command(coordinator, **arguments)

    return with_access(run)

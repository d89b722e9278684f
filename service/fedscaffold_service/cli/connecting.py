"""How a command reaches the service and finds its job. No option's value is a secret."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from fedscaffold import TLS, Coordinator, Job
from fedscaffold._contract.address import DEFAULT_ADDRESS
from fedscaffold._contract.credentials import Token
from fedscaffold._tooling import connection_of
from fedscaffold.errors import InvalidRequest, Unauthenticated
from fedscaffold_service.cli.parameters import MadeBy, Setting
from fedscaffold_service.security.directory import CredentialsDirectory

_FIRST_ANSWER_SECONDS = 5.0
# Long enough for a restart of the service, which `job watch` should outlive.
_OUTAGE_SECONDS = 60.0

_option = functools.partial(Setting, rich_help_panel="Connection")


@dataclass(frozen=True, kw_only=True)
class Access:
    address: Annotated[
        str, _option("HOST:PORT", "The service, or its replicas with commas between.")
    ] = DEFAULT_ADDRESS
    credentials: Annotated[
        Path | None, _option("DIR", "Take the CA and the token from `init`'s directory.")
    ] = None
    token_file: Annotated[
        Path | None, _option("FILE", "Holds the token; or put it in FEDSCAFFOLD_TOKEN.")
    ] = None
    tls: Annotated[bool, _option(None, "Use TLS, and trust the system's roots.")] = False
    tls_ca: Annotated[Path | None, _option("FILE", "Use TLS, and trust this CA.")] = None
    client_cert: Annotated[Path | None, _option("FILE", "The certificate for mutual TLS.")] = None
    client_key: Annotated[Path | None, _option("FILE", "Its private key.")] = None

    @property
    def directory(self) -> CredentialsDirectory | None:
        return None if self.credentials is None else CredentialsDirectory.existing(self.credentials)

    def token(self) -> Token | None:
        given: Token | None = self.token_file or os.environ.get("FEDSCAFFOLD_TOKEN") or None
        if given is None and (directory := self.directory) is not None:
            is_a_viewers = directory.viewer_token.exists() and not directory.admin_token.exists()
            return directory.viewer_token if is_a_viewers else directory.admin_token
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
def connect(access: Access) -> Iterator[Coordinator]:
    # gRPC's C core would print its own line about a failed handshake beside our error.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    token, tls = access.token(), access.transport()
    with Coordinator(access.address, token=token, tls=tls, retry_timeout=0) as coordinator:
        connection_of(coordinator).ping(_FIRST_ANSWER_SECONDS)
        connection_of(coordinator).retry_timeout = _OUTAGE_SECONDS
        try:
            yield coordinator
        except Unauthenticated as error:
            if token is not None:
                raise
            raise Unauthenticated(
                f"{error}; give --credentials or --token-file, or set FEDSCAFFOLD_TOKEN"
            ) from None


Connected = Annotated[Coordinator, MadeBy(connect)]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="The job's name.")]
MemberName = Annotated[str, typer.Argument(metavar="MEMBER", help="The member's name.")]
SiteNames = Annotated[list[str], typer.Argument(metavar="SITE...", help="The sites' names.")]


def _find_job(coordinator: Connected, name: JobName) -> Job:
    return coordinator.job(name)


NamedJob = Annotated[Job, MadeBy(_find_job)]

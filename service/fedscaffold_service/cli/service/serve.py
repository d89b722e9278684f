"""`serve`: from its flags to a running service."""

import asyncio
import enum
import logging
import math
import os
import re
import signal
from dataclasses import Field, dataclass, fields
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from fedscaffold._contract.address import DEFAULT_ADDRESS, Address
from fedscaffold.errors import InvalidRequest
from fedscaffold_service import machine
from fedscaffold_service.cli.parameters import MadeBy, Setting, keyword
from fedscaffold_service.cli.service.store_options import StoreOptions
from fedscaffold_service.jobs.capacity import Capacity
from fedscaffold_service.limits import Limits
from fedscaffold_service.monitoring.logs import configure_logging
from fedscaffold_service.security.directory import CredentialsDirectory
from fedscaffold_service.settings import Protection, Settings

_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?) ?(?:([kmgt])(i?)b|b)?", re.ASCII | re.IGNORECASE)
_DRAIN_SECONDS = 8.0

_log = logging.getLogger("fedscaffold.service")
_security = partial(Setting, rich_help_panel="Security")


@dataclass(frozen=True, kw_only=True)
class SecurityOptions:
    credentials: Annotated[
        Path | None, _security("DIR", "From `init`: turns on TLS and tokens.")
    ] = None
    mutual_tls: Annotated[bool, _security(None, "Also require a certificate from that CA.")] = False
    tls_cert: Annotated[Path | None, _security("FILE", "Your own certificate chain.")] = None
    tls_key: Annotated[Path | None, _security("FILE", "Its private key.")] = None
    client_ca: Annotated[Path | None, _security("FILE", "Require a certificate from this CA.")] = (
        None
    )
    admin_token_file: Annotated[
        Path | None, _security("FILE", "Holds the admin token; or set FEDSCAFFOLD_ADMIN_TOKEN.")
    ] = None
    viewer_token_file: Annotated[
        Path | None, _security("FILE", "Holds the viewer token; or set FEDSCAFFOLD_VIEWER_TOKEN.")
    ] = None
    insecure: Annotated[
        bool, _security(None, "Serve other users and machines, even without TLS or tokens.")
    ] = False

    def protection(self) -> Protection:
        """The protection that the flags ask for, with the rest from the credentials directory."""
        certificate, key, client_ca = self.tls_cert, self.tls_key, self.client_ca
        # A variable that is set but empty is an error, and must not leave the service open.
        token = self.admin_token_file or os.environ.get("FEDSCAFFOLD_ADMIN_TOKEN")
        viewer = self.viewer_token_file or os.environ.get("FEDSCAFFOLD_VIEWER_TOKEN")
        viewer_is_optional = viewer is None
        if (certificate is None) != (key is None):
            raise InvalidRequest("--tls-cert and --tls-key must be given together")
        if self.credentials is not None:
            directory = CredentialsDirectory.existing(self.credentials)
            certificate = certificate or directory.server_certificate
            key = key or directory.server_key
            client_ca = client_ca or (directory.ca if self.mutual_tls else None)
            token = directory.admin_token if token is None else token
            viewer = directory.viewer_token if viewer is None else viewer
        if viewer is not None and token is None:
            raise InvalidRequest(
                "a viewer token needs an admin token, without which the service asks for none"
            )
        if self.mutual_tls and client_ca is None:
            raise InvalidRequest("--mutual-tls needs --credentials or --client-ca")
        if client_ca is not None and (certificate is None or token is None):
            raise InvalidRequest(
                "mutual TLS needs a server certificate, and an admin token without which "
                "every site could act as the coordinator; --credentials gives both"
            )
        return Protection(
            certificate=certificate,
            key=key,
            client_ca=client_ca,
            admin_token=token,
            viewer_token=viewer,
            viewer_is_optional=viewer_is_optional,
        )


def _size(value: str | int) -> int:
    if match := _SIZE.fullmatch(str(value).strip()):
        power = " kmgt".index((match[2] or " ").lower())
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise typer.BadParameter(f"{value!r} is not a size above 0, such as 8192, 500MB or 2GiB")


def _seconds(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value} is not a number of seconds above 0")
    return value


def _limit_flag(field: Field[Any]) -> Parameter:
    kind, limit = get_args(field.type)
    checks: dict[str, dict[str, Any]] = {
        "SIZE": {"parser": _size},
        "SECONDS": {"callback": _seconds},
        "N": {"min": limit.least, "max": limit.most},
    }
    setting = Setting(limit.unit, limit.help, rich_help_panel="Limits", **checks[limit.unit])
    return keyword(field.name, kind, setting, field.default)


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(enum.StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def serve(
    where: StoreOptions,
    security: SecurityOptions,
    limits: Annotated[Limits, MadeBy(Limits, [_limit_flag(each) for each in fields(Limits)])],
    listen: Annotated[str, Setting("HOST:PORT", "Port 0 picks a free one.")] = DEFAULT_ADDRESS,
    dask: Annotated[
        str | None, Setting("HOST:PORT", "A Dask scheduler, whose workers close the rounds.")
    ] = None,
    metrics_listen: Annotated[
        str | None, Setting("HOST:PORT", "Serve Prometheus metrics here.")
    ] = None,
    audit_log: Annotated[
        Path | None, Setting("FILE", "By default, audit.jsonl in --state-dir.")
    ] = None,
    log_format: Annotated[
        LogFormat, Setting(None, "The log's format.", case_sensitive=False)
    ] = LogFormat.TEXT,
    log_level: Annotated[
        LogLevel, Setting(None, "The least that is logged.", case_sensitive=False)
    ] = LogLevel.INFO,
) -> None:
    """Run the aggregation service until SIGTERM or Ctrl-C."""
    machine.require_unix()
    database, blobs = where.cluster()
    settings = Settings(
        listen=Address.parse(listen, listening=True),
        state_dir=where.state_dir,
        database=database,
        blobs=blobs,
        dask=dask,
        protection=security.protection(),
        insecure=security.insecure,
        audit_log=audit_log,
        metrics_listen=Address.parse(metrics_listen, listening=True) if metrics_listen else None,
        limits=limits,
        capacity=Capacity(machine.raise_open_files_limit(), machine.memory_limit()),
    )
    configure_logging(as_json=log_format == LogFormat.JSON, level=log_level)
    asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    from fedscaffold_service.rpc.server import running_service

    machine.share_arenas()
    asyncio.get_running_loop().set_default_executor(machine.started_threads(4, "fedscaffold-files"))
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running_service(settings, drain_seconds=_DRAIN_SECONDS) as service:
        whom = ", for this user only" if settings.is_personal else ""
        _log.info("started with %s%s", settings.protection, whom, extra={"event": "started"})
        _log.info(
            "jobs are kept in %s", settings.blobs or settings.state_dir.expanduser().resolve()
        )
        if service.metrics_address is not None:
            _log.info("metrics are at http://%s/metrics", service.metrics_address)
        print(f"listening on {service.address}", flush=True)
        await stop.wait()
        _log.info("stopping", extra={"event": "stopping"})

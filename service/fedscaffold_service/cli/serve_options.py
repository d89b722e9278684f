"""The groups of options that `fedscaffold serve` takes."""

import math
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedscaffold_service.cli.option_groups import setting
from fedscaffold_service.limits import Limits
from fedscaffold_service.security.protection import Protection

_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?) ?(?:([kmgt])(i?)b|b)?", re.ASCII | re.IGNORECASE)

_security = partial(setting, rich_help_panel="Security")
_limit = partial(setting, rich_help_panel="Limits")


@dataclass(frozen=True, kw_only=True)
class SecurityOptions:
    credentials: Annotated[
        Path | None,
        _security("--credentials", "DIR", "From `init`: turns on TLS and tokens."),
    ] = None
    mutual_tls: Annotated[
        bool, _security("--mutual-tls", None, "Also require a certificate from that CA.")
    ] = False
    tls_cert: Annotated[
        Path | None, _security("--tls-cert", "FILE", "Your own certificate chain.")
    ] = None
    tls_key: Annotated[Path | None, _security("--tls-key", "FILE", "Its private key.")] = None
    client_ca: Annotated[
        Path | None, _security("--client-ca", "FILE", "Require a certificate from this CA.")
    ] = None
    admin_token_file: Annotated[
        Path | None,
        _security("--admin-token-file", "FILE", "Or put the token in FEDSCAFFOLD_ADMIN_TOKEN."),
    ] = None
    insecure: Annotated[
        bool, _security("--insecure", None, "Listen beyond loopback without TLS or tokens.")
    ] = False

    def protection(self) -> Protection:
        return Protection.gather(
            self.credentials,
            mutual_tls=self.mutual_tls,
            certificate=self.tls_cert,
            key=self.tls_key,
            client_ca=self.client_ca,
            # One that is set but empty is an error, and must not leave the service open.
            admin_token=self.admin_token_file or os.environ.get("FEDSCAFFOLD_ADMIN_TOKEN"),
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


@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    max_model_bytes: Annotated[
        int, _limit("--max-model-bytes", "SIZE", "Of a job's tensors.", parser=_size)
    ] = Limits.max_model_bytes
    max_tensors: Annotated[int, _limit("--max-tensors", "N", "In a job.", min=1)] = (
        Limits.max_tensors
    )
    # The longest names still fit in a token, and that in gRPC's 8 KB of metadata.
    max_name_length: Annotated[
        int, _limit("--max-name-length", "N", "Characters in any name.", min=1, max=360)
    ] = Limits.max_name_length
    max_metrics_bytes: Annotated[
        int, _limit("--max-metrics-bytes", "SIZE", "Of one set of metrics.", parser=_size)
    ] = Limits.max_metrics_bytes
    max_members: Annotated[int, _limit("--max-members", "N", "In a job.", min=1)] = (
        Limits.max_members
    )
    max_jobs: Annotated[int, _limit("--max-jobs", "N", "In the service.", min=1)] = Limits.max_jobs
    max_streams: Annotated[int, _limit("--max-streams", "N", "Calls open at once.", min=1)] = (
        Limits.max_streams
    )
    max_site_streams: Annotated[
        int, _limit("--max-site-streams", "N", "Calls open with one site's credentials.", min=2)
    ] = Limits.max_site_streams
    stall_timeout: Annotated[
        float, _limit("--stall-timeout", "SECONDS", "For one message.", callback=_seconds)
    ] = Limits.stall_timeout

    def limits(self) -> Limits:
        return Limits(**vars(self))

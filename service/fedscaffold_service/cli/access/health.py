"""`health`: tries the way to the service, step by step."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fedscaffold._contract.address import parse_replicas
from fedscaffold._contract.checks import positive_number
from fedscaffold._contract.credentials import MemberRef, read_token
from fedscaffold._contract.invitation import Invitation
from fedscaffold._tooling import diagnose
from fedscaffold.errors import FedScaffoldError
from fedscaffold_service.cli.connecting import Access
from fedscaffold_service.cli.output import say
from fedscaffold_service.security.tokens import claimed_site


def health(
    access: Access,
    invitation: Annotated[
        Path | None,
        typer.Argument(
            metavar="[INVITATION]",
            help="From `site invite` or `member invite`; it replaces the connection options.",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each step.")] = 5.0,
) -> None:
    """Check the way to the service: address, proxy, TLS and credentials.

    It exits with 1 and names the step that fails. It changes nothing in the service.
    """
    timeout = min(positive_number(timeout, "--timeout"), 3600)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # the steps say it better
    site = None
    if invitation is None:
        address, given, tls = access.address, access.token(), access.transport()
    else:
        file = Invitation.read(invitation)
        address, given, tls = file.address, file.token, file.tls
        site = MemberRef(file.job, file.name)
    token = None if given is None else read_token(given)
    site = site or claimed_site(token or "")
    failed = []
    for replica in parse_replicas(address):
        for step in diagnose(replica, token, tls, site, timeout):
            say(f"{step.name:<12} {'ok' if step.ok else 'FAILED':<7} {step.detail}")
            if not step.ok:
                failed.append(f"the {step.name} step failed for {replica}")
    if failed:
        raise FedScaffoldError("; ".join(failed))

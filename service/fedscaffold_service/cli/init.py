"""`fedscaffold init`."""

from pathlib import Path
from typing import Annotated

from fedscaffold_service.cli.option_groups import setting
from fedscaffold_service.cli.output import say
from fedscaffold_service.security.directory import CredentialsDirectory

DEFAULT_DIRECTORY = Path("credentials")


def init(
    credentials: Annotated[
        Path, setting("--credentials", "DIR", "Where to keep the files.")
    ] = DEFAULT_DIRECTORY,
    host: Annotated[
        list[str] | None,
        setting("--host", "NAME", "A DNS name or IP address that sites use. Repeatable."),
    ] = None,
) -> None:
    """Make a CA, a server certificate and an admin token.

    Run again, it keeps them all, adds new hosts and renews a certificate that is near its end.
    """
    from fedscaffold_service.security.certificates import hosts_of
    from fedscaffold_service.security.provisioning import provision, read_certificate

    directory = CredentialsDirectory(credentials)
    hosts = [part for entry in host or () for part in entry.split(",") if part.strip()]
    if written := provision(directory, hosts):
        say(f"Wrote {', '.join(path.name for path in written)} in {directory.path}.")
    else:
        say(f"{directory.path} is up to date.")
    server = read_certificate(directory.server_certificate)
    say(
        f"The server certificate is for {', '.join(hosts_of(server))}, "
        f"until {server.not_valid_after_utc.date()}."
    )

"""The `site` commands and `member invite`, which give sites their access and end it."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from fedscaffold import TLS, Coordinator
from fedscaffold._contract.address import Address, parse_replicas
from fedscaffold._contract.checks import checked_name
from fedscaffold._contract.credentials import NO_JOB, read_certificates
from fedscaffold._contract.files import make_directory, replacing
from fedscaffold._contract.invitation import Invitation
from fedscaffold._contract.masks import fingerprint
from fedscaffold._tooling import signing_key, site_folder
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.connecting import (
    Access,
    Connected,
    JobName,
    MemberName,
    SiteNames,
    connect,
)
from fedscaffold_service.cli.output import AsJson, local_time, print_json, print_table, say, warn
from fedscaffold_service.cli.parameters import Setting

_LONGEST_FILE_NAME = 255  # bytes

SiteAddress = Annotated[
    str | None, Setting("HOST:PORT", "The service as the site sees it, if not --address.")
]


def invite(
    access: Access,
    job: JobName,
    name: MemberName,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, JOB-NAME.json."),
    ] = None,
    site_address: SiteAddress = None,
) -> None:
    """Write the one file that a site needs for one job, for Client.from_file.

    It holds a new token, so any earlier one of this member stops working.
    """
    job, name = checked_name(job, "job"), checked_name(name, "member")
    _write(access, job, {name: output or _file_name(f"{job}-{name}")}, site_address)


def invite_sites(
    access: Access,
    names: SiteNames,
    output_dir: Annotated[
        Path, typer.Option("--output-dir", "-o", metavar="DIR", help="Where to write NAME.json.")
    ] = Path(),
    site_address: SiteAddress = None,
) -> None:
    """Give each site one identity, and write the one file that it needs for all its jobs.

    The file holds a new token, so any earlier one of this site stops working.
    """
    checked = [checked_name(name, "site") for name in names]
    make_directory(output_dir.expanduser(), 0o700)
    _write(access, NO_JOB, {name: output_dir / _file_name(name) for name in checked}, site_address)


def show_fingerprint(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The site's name, or its invitation.")
    ] = None,
    state_dir: Annotated[
        Path | None, Setting("DIR", "The site's folder, if it is not the usual one for NAME.")
    ] = None,
) -> None:
    """At a site: print what the other sites put in their policies' `peers`.

    It makes the site's key if there is none yet.
    """
    if name is None and state_dir is None:
        raise InvalidRequest("give the site's NAME, or the --state-dir that its programs use")
    if name is not None:
        is_file = name.lower().endswith(".json")
        name = Invitation.read(name).name if is_file else checked_name(name, "site")
    folder = site_folder(name or "", state_dir)
    is_new = not folder.exists()
    say(fingerprint(signing_key(folder).public_key().public_bytes_raw()))
    if is_new:  # a mistyped name or folder gives a key that no program uses
        warn(f"this is a new key, in {folder}; the site's programs must use that folder")


def _file_name(stem: str) -> Path:
    if len(escaped := quote(f"{stem}.json", safe="")) <= _LONGEST_FILE_NAME:
        return Path(escaped)
    # The digest tells apart the names that are the same once cut.
    ending = f"-{hashlib.sha256(stem.encode()).hexdigest()[:8]}.json"
    letters = "".join(c if c.isalnum() or c == "-" or not c.isascii() else "_" for c in stem)
    room = _LONGEST_FILE_NAME - len(ending)
    return Path(letters.encode()[:room].decode(errors="ignore") + ending)


def _write(access: Access, job: str, paths: Mapping[str, Path], site_address: str | None) -> None:
    replicas = parse_replicas(site_address or access.address)
    address = ",".join(map(str, replicas))
    # Whatever can fail comes before a new token, which ends the old one.
    files = [(n, path.expanduser(), _site_tls(access, replicas)) for n, path in paths.items()]
    for name, path, _ in files:
        _refuse_to_replace_another(path, job, name)
    with connect(access) as coordinator:
        issuer = coordinator if job == NO_JOB else coordinator.job(job)
        identities = coordinator.sites() if job == NO_JOB else []
        in_use = {each.name for each in identities if not each.revoked}
        for name, path, tls in files:
            _refuse_to_replace_another(path, job, name)  # a file system may ignore case
            with replacing(path) as draft:
                token = issuer.issue_token(name)
                invitation = Invitation(address=address, job=job, name=name, token=token, tls=tls)
                draft.write_bytes(invitation.to_json().encode())
            say(f"Wrote {path} for {name!r} at {address}. It is a secret: send it privately.")
            if name in in_use:
                warn(f"{name!r} is shut out of its jobs until it has this new file")
    if all(replica.is_loopback for replica in replicas):
        say("That address works on this machine only; --site-address gives another.")


def _site_tls(access: Access, replicas: list[Address]) -> TLS | None:
    from fedscaffold_service.security import provisioning

    own, directory = access.transport(), access.directory
    if own is None:
        if remote := [replica for replica in replicas if not replica.is_loopback]:
            raise InvalidRequest(
                f"the site's token would travel to {remote[0]} in the clear; "
                "reach the service over TLS, and the invitation will too"
            )
        return None
    ca = None if own.ca is None else read_certificates(own.ca, "the CA certificate")
    if directory is not None and own.ca == directory.ca:
        provisioning.check_hosts(directory, (replica.host for replica in replicas))
    if directory is None or not directory.ca_key.exists():
        return TLS(ca=ca)
    certificate, key = provisioning.new_client_pems(directory)
    return TLS(ca=ca, certificate=certificate, key=key)


def _refuse_to_replace_another(path: Path, job: str, name: str) -> None:
    if path.exists():
        try:
            earlier = Invitation.read(path)
        except InvalidRequest:
            earlier = None
        if earlier is None or (earlier.job, earlier.name) != (job, name):
            raise InvalidRequest(
                f"{path} exists and is not this member's invitation; choose another place with -o"
            )


def list_sites(coordinator: Connected, as_json: AsJson = False) -> None:
    """List the sites that have an identity, with the jobs that admit each."""
    sites = coordinator.sites()
    if as_json:
        print_json(sites)
    elif sites:
        print_table(
            ("site", "revoked", "invited", "jobs"),
            (
                (s.name, s.revoked, local_time(s.issued_at), ", ".join(s.jobs) or None)
                for s in sites
            ),
        )
    else:
        say("No site has an identity yet; `fedscaffold site invite` gives one.")


def add(coordinator: Connected, job_name: JobName, names: SiteNames) -> None:
    """Have a job admit these sites' identities."""
    job = coordinator.job(job_name)
    for name in names:
        job.add_site(name)
        say(f"Job {job.name} admits {name}.")
    warn_of_revoked(coordinator, names)


def revoke(coordinator: Connected, names: SiteNames) -> None:
    """Shut these sites' identities out of every job. They keep their variates."""
    for name in names:
        coordinator.revoke_token(name)
        say(f"Revoked the identity of {name!r} in every job.")
    say("A token from `member invite` is separate; `token revoke JOB NAME` ends one.")


def warn_of_revoked(coordinator: Coordinator, names: Collection[str]) -> None:
    # A job would wait for such a site in vain.
    admitted = {checked_name(name, "site") for name in names}
    for site in coordinator.sites():
        if site.revoked and site.name in admitted:
            warn(f"{site.name!r} is revoked, and cannot join until `site invite` is run for it")

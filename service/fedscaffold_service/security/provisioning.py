"""Fills a credentials directory. A key is made once, so no run undoes an earlier one."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedscaffold._contract.credentials import read_certificates, read_key_pair
from fedscaffold._contract.files import make_directory, replacing
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.security import certificates
from fedscaffold_service.security.certificates import Authority, Key, to_pem
from fedscaffold_service.security.directory import CredentialsDirectory, renew
from fedscaffold_service.security.tokens import new_role_token

# The health check and the operator's commands come from the service's own machine.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_RENEW_WITHIN = timedelta(days=90)


def provision(directory: CredentialsDirectory, hosts: Iterable[str]) -> list[Path]:
    """Writes what is missing, about to expire or short of a host, and returns those paths."""
    wanted = [*map(certificates.checked_host, hosts), *_LOOPBACK]
    if not directory.path.exists():
        make_directory(directory.path, 0o700)
        (directory.path / ".gitignore").write_text("*\n")
    written: list[Path] = []

    def create(path: Path, content: bytes) -> None:
        with replacing(path, overwrite=False) as draft:
            draft.write_bytes(content)
        written.append(path)

    def key_at(path: Path) -> Key:
        if not path.exists():
            create(path, to_pem(certificates.new_key()))
        return _read_key(path)

    def keep_current(path: Path, key_path: Path, server_hosts: list[str]) -> None:
        """Makes or renews a certificate. With no hosts, it is a client's."""
        names = server_hosts
        if path.exists():
            current = read_certificate(path)
            names = [*certificates.hosts_of(current), *names]
            if key_path.exists() and _is_current(current, names, directory, key_path):
                return
        ca, key = _read_authority(directory), key_at(key_path)
        signed = ca.sign_server(key, dict.fromkeys(names)) if server_hosts else ca.sign_client(key)
        renew(path, to_pem(signed))
        written.append(path)

    if not directory.ca.exists():
        if directory.server_certificate.exists() and not directory.ca_key.exists():
            raise InvalidRequest(
                f"{directory.server_certificate} is there without ca.crt and ca.key; "
                "restore them, or use an empty directory"
            )
        ca = certificates.self_signed(key_at(directory.ca_key))
        create(directory.ca, to_pem(ca))
    keep_current(directory.server_certificate, directory.server_key, wanted)
    keep_current(directory.admin_certificate, directory.admin_key, [])
    if not directory.admin_token.exists():
        create(directory.admin_token, f"{new_role_token('admin')}\n".encode())
    if not directory.viewer_token.exists():
        create(directory.viewer_token, f"{new_role_token('viewer')}\n".encode())
    return written


def new_client_pems(directory: CredentialsDirectory) -> tuple[bytes, bytes]:
    """A certificate for mutual TLS, and its key."""
    key = certificates.new_key()
    return to_pem(_read_authority(directory).sign_client(key)), to_pem(key)


def check_hosts(directory: CredentialsDirectory, hosts: Iterable[str]) -> None:
    """Refuses a host that the server's certificate, if it is here, does not name."""
    if (path := directory.server_certificate).exists():
        named = set(certificates.hosts_of(read_certificate(path)))
        for host in map(certificates.checked_host, hosts):
            if not named & {host, f"*.{host.partition('.')[2]}"}:
                raise InvalidRequest(
                    f"{path} is not for {host}, so the site would refuse it; "
                    f"add the name with `fedscaffold init --host {host}`"
                )


def _read_authority(directory: CredentialsDirectory) -> Authority:
    read_key_pair(directory.ca, directory.ca_key, "CA")
    return Authority(read_certificate(directory.ca), _read_key(directory.ca_key))


def read_certificate(path: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(read_certificates(path, "the certificate"))


def _is_current(
    certificate: x509.Certificate, hosts: list[str], directory: CredentialsDirectory, key: Path
) -> bool:
    if certificate.issuer != read_certificate(directory.ca).subject:
        raise InvalidRequest(
            f"the certificate of {key} was not signed by {directory.ca}; "
            "delete it to have a new one made"
        )
    return (
        set(hosts) <= set(certificates.hosts_of(certificate))
        and certificate.not_valid_after_utc - datetime.now(UTC) > _RENEW_WITHIN
        and certificate.public_key() == _read_key(key).public_key()
    )


def _read_key(path: Path) -> Key:
    try:
        key = load_pem_private_key(path.read_bytes(), password=None)
    except (TypeError, ValueError):
        key = None
    if not isinstance(key, Key):
        raise InvalidRequest(f"{path} is not a key that `fedscaffold init` made")
    return key

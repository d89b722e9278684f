"""The service's side of TLS. A renewed certificate is taken up without a restart."""

import logging
from datetime import UTC, datetime
from pathlib import Path

import grpc

from fedscaffold._contract.credentials import read_certificates, read_key_pair
from fedscaffold.errors import InvalidRequest

_log = logging.getLogger("fedscaffold.service")


class ServerTLS:
    def __init__(self, certificate: Path, key: Path, client_ca: Path | None) -> None:
        self._certificate, self._key, self._client_ca = certificate, key, client_ca
        self._stamps = self._stamp_files()
        self._current = self._handed_over = self._load()

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            self._current,
            self._fetch,  # type: ignore[arg-type]
            require_client_authentication=self._client_ca is not None,
        )

    def reload(self) -> bool:
        """Rereads the files. False if they are as they were, or unusable, or half replaced."""
        if (stamps := self._stamp_files()) == self._stamps:
            return False
        self._stamps = stamps
        try:
            self._current = self._load()
        except InvalidRequest as error:
            _log.error("keeping the certificate in use: %s", error)
            return False
        return True

    def _fetch(self) -> grpc.ServerCertificateConfiguration | None:
        """The configuration for each new connection. gRPC takes None as no change."""
        current, previous = self._current, self._handed_over
        self._handed_over = current
        return None if current is previous else current

    def _load(self) -> grpc.ServerCertificateConfiguration:
        from cryptography import x509

        chain, key = read_key_pair(self._certificate, self._key, "server")
        roots = read_certificates(self._client_ca, "the client CA") if self._client_ca else None
        expires = x509.load_pem_x509_certificate(chain).not_valid_after_utc
        if expires < datetime.now(UTC):
            raise InvalidRequest(
                f"the server certificate {str(self._certificate)!r} expired on {expires.date()}; "
                "`fedscaffold init` renews one that it made"
            )
        self.expires = expires
        return grpc.ssl_server_certificate_configuration([(key, chain)], roots)

    def _stamp_files(self) -> list[tuple[int, int, int] | None]:
        return [_stamp(path) for path in (self._certificate, self._key, self._client_ca) if path]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.expanduser().stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size

"""A small certificate authority, and the names that certificates carry."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedscaffold._contract.checks import checked_name, quoted
from fedscaffold._contract.credentials import MemberRef
from fedscaffold.errors import InvalidRequest, LimitExceeded

Key = ec.EllipticCurvePrivateKey

CA_LIFETIME = timedelta(days=3650)
LIFETIME = timedelta(days=825)
# A site whose clock is slow must not find a new certificate not yet valid.
_BACKDATING = timedelta(days=1)
_HOST_NAME = re.compile(r"(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_SITE_URI = re.compile(r"fedscaffold://site/([^/]+)/([^/]+)")


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: Key

    def sign_server(self, key: Key, hosts: Iterable[str]) -> x509.Certificate:
        builder = self._leaf("fedscaffold service", key, ExtendedKeyUsageOID.SERVER_AUTH)
        names = x509.SubjectAlternativeName([_general_name(host) for host in hosts])
        return builder.add_extension(names, critical=False).sign(self.key, hashes.SHA256())

    def sign_client(self, key: Key) -> x509.Certificate:
        """A client's certificate. It names no member, so revoking a token shuts its holder out."""
        builder = self._leaf("fedscaffold client", key, ExtendedKeyUsageOID.CLIENT_AUTH)
        return builder.sign(self.key, hashes.SHA256())

    def _leaf(self, name: str, key: Key, usage: x509.ObjectIdentifier) -> x509.CertificateBuilder:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            _builder(name, key, LIFETIME, is_ca=False)
            .issuer_name(self.certificate.subject)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
            .add_extension(issuer, critical=False)
        )


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def self_signed(key: Key) -> x509.Certificate:
    """A CA's certificate, named after its key, so that a replacement fits what it had signed."""
    fingerprint = x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest.hex()
    name = f"fedscaffold CA {fingerprint[:12]}"
    builder = _builder(name, key, CA_LIFETIME, is_ca=True).issuer_name(_subject(name))
    return builder.sign(key, hashes.SHA256())


def to_pem(item: Key | x509.Certificate) -> bytes:
    if isinstance(item, x509.Certificate):
        return item.public_bytes(serialization.Encoding.PEM)
    return item.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def checked_host(text: str) -> str:
    """A DNS name or an IP address, in the form that `hosts_of` gives."""
    host = text.strip().lower().removesuffix(".")
    try:
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        if len(host) > 253 or not _HOST_NAME.fullmatch(host):
            raise InvalidRequest(
                f"the host {quoted(text)} is not a DNS name in ASCII or an IP address; "
                "leave out any scheme and port"
            ) from None
    return host


def hosts_of(certificate: x509.Certificate) -> list[str]:
    names = _alternative_names(certificate)
    return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


def site_of(pem: bytes) -> MemberRef | None:
    """The member that a client certificate admits by its one `fedscaffold://site/JOB/NAME`."""
    names = _alternative_names(x509.load_pem_x509_certificate(pem))
    uris = (name.value for name in names if isinstance(name, x509.UniformResourceIdentifier))
    found = [match for uri in uris if (match := _SITE_URI.fullmatch(uri))]
    if len(found) != 1:
        return None
    try:
        return MemberRef(
            *(checked_name(unquote(n, errors="strict"), "") for n in found[0].groups())
        )
    except (ValueError, LimitExceeded):
        return None


def _alternative_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    extensions = (extension.value for extension in certificate.extensions)
    return [n for e in extensions if isinstance(e, x509.SubjectAlternativeName) for n in e]


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _builder(name: str, key: Key, lifetime: timedelta, *, is_ca: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )

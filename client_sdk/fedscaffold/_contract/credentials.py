"""Tokens and certificates, as users pass them.

No message here quotes a token, or a path that may be one.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from fedscaffold._contract.checks import quoted
from fedscaffold.errors import InvalidRequest

Token = str | os.PathLike[str]

MAX_TOKEN_LENGTH = 4096
NO_JOB = ""
"""Stands for the job in the credentials of an identity, which serve every job that admits it."""
_BEARER = re.compile(r"[A-Za-z0-9._~+/=-]+")
Pem = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class MemberRef:
    """Whom a site's credentials admit."""

    job: str
    member: str


def read_token(token: Token) -> str:
    """The token as text. A `str` is the token itself, and a `Path` names a file that holds it."""
    where = "the token"
    if isinstance(token, os.PathLike):
        path = Path(token).expanduser()
        # The commonest slip with --token-file is to give it the token.
        named = "" if str(path).startswith("fedscaffold-") else f" {str(path)!r}"
        where = f"the token file{named}"
        try:
            token = path.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise InvalidRequest(f"cannot read {where}: {error.strerror}") from None
    elif isinstance(token, str) and os.path.isfile(token):
        raise InvalidRequest("the token is the name of a file; to read it, pass a pathlib.Path")
    if not isinstance(token, str):
        raise InvalidRequest(f"the token must be a str or a Path, not a {type(token).__name__}")
    if not (token := token.strip()):
        raise InvalidRequest(f"{where} is empty")
    if len(token) > MAX_TOKEN_LENGTH or not _BEARER.fullmatch(token):
        raise InvalidRequest(
            f"{where} must be one word of letters, digits and ._~+/=- in plain UTF-8, "
            "with no quotes around it"
        )
    return token


@dataclass(frozen=True, kw_only=True, repr=False)
class TLS:
    """A caller's TLS settings. Each certificate or key is a PEM file's path, or PEM as bytes.

    Attributes:
        ca: The authority that signed the service's certificate. None trusts the system's roots.
        certificate: This caller's certificate, for a service that requires mutual TLS.
        key: Its private key, without a password.
        server_name: The name to expect in the service's certificate, if not the address's host.
    """

    ca: Pem | None = None
    certificate: Pem | None = None
    key: Pem | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InvalidRequest("a client certificate and its key must be given together")

    def __repr__(self) -> str:
        roots = "the system's roots" if self.ca is None else "a given CA"
        return f"<{'TLS' if self.key is None else 'mutual TLS'} that trusts {roots}>"


def checked_tls(tls: object) -> TLS | None:
    if isinstance(tls, bool | None):
        return TLS() if tls else None
    if not isinstance(tls, TLS):
        raise InvalidRequest(
            f"tls must be True or a fedscaffold.TLS, such as TLS(ca='ca.crt'), "
            f"not a {type(tls).__name__}"
        )
    return tls


def read_certificates(source: Pem, what: str) -> bytes:
    """Checks the PEM here, since gRPC would only fail each handshake without saying why."""
    # Imported late, as it would slow the start of every site that has no certificate.
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    pem = _read(source, what)
    try:
        certificates = x509.load_pem_x509_certificates(pem)
    except ValueError:
        raise InvalidRequest(
            f"{_named(source, what)} is not a PEM certificate, which starts with "
            "-----BEGIN CERTIFICATE-----"
        ) from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)


def read_key_pair(certificate: Pem, key: Pem, whose: str) -> tuple[bytes, bytes]:
    """A certificate chain and its private key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization

    chain = read_certificates(certificate, f"the {whose} certificate")
    what = f"the {whose} key"
    pem = _read(key, what)
    try:
        private = serialization.load_pem_private_key(pem, password=None)
    except TypeError:
        raise InvalidRequest(
            f"{_named(key, what)} has a password; `openssl pkey` writes a copy without one"
        ) from None
    except ValueError:
        raise InvalidRequest(f"{_named(key, what)} is not a PEM private key") from None
    if private.public_key() != x509.load_pem_x509_certificate(chain).public_key():
        raise InvalidRequest(f"{_named(key, what)} does not belong to the {whose} certificate")
    return chain, private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _read(source: Pem, what: str) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | os.PathLike) or "-----" in str(source) or "\n" in str(source):
        raise InvalidRequest(f"{what} must be a path or, in Python, the PEM as bytes")
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {_named(source, what)}: {error.strerror}") from None


def _named(source: Pem, what: str) -> str:
    return what if isinstance(source, bytes) else f"{what} {quoted(os.fspath(source))}"

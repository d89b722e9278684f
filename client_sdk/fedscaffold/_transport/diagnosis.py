"""Takes the steps from a site to the service one at a time, to find the one that fails."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from fedscaffold._contract.address import Address
from fedscaffold._contract.credentials import TLS, MemberRef, Token
from fedscaffold._transport.connection import Connection
from fedscaffold.errors import FedScaffoldError, ServiceUnavailable, StorageError, TLSError

Name = Literal["address", "proxy", "TLS", "service", "credentials"]


@dataclass(frozen=True)
class Step:
    name: Name
    ok: bool
    detail: str


def diagnose(
    address: Address, token: Token | None, tls: TLS | None, site: MemberRef | None, timeout: float
) -> Iterator[Step]:
    """The steps, up to the first that fails. It neither enrolls a member nor makes one present."""
    for step in _steps(address, token, tls, site, timeout):
        yield step
        if not step.ok:
            return


def _steps(
    address: Address, token: Token | None, tls: TLS | None, site: MemberRef | None, timeout: float
) -> Iterator[Step]:
    proxy = _proxy_for(address)
    if proxy is None:
        yield _connect("address", address, timeout, _ignored_proxy(address))
    else:
        yield Step("address", True, f"{address} is left to the proxy to find")
        if not (reached := _connect_proxy(*proxy, timeout)).ok:
            yield reached

    with closing(Connection(str(address), 0, tls=tls)) as connection:
        failure = _failure_of(lambda: connection.ping(timeout))
    is_silent = isinstance(failure, ServiceUnavailable) and not isinstance(failure, StorageError)
    if proxy is None:
        yield Step("proxy", True, "none is used")
    elif is_silent:
        yield Step("proxy", False, f"no tunnel through the proxy in {proxy[0]}: {failure}")
    else:
        yield Step("proxy", True, f"the proxy in {proxy[0]} opens a tunnel")
    if isinstance(failure, TLSError):
        yield Step("TLS", False, str(failure))
    if is_silent:
        name: Name = "service" if tls is None else "TLS"
        yield Step(name, False, f"the port is open, but gRPC gets no answer: {failure}")
    yield Step("TLS", True, "not used" if tls is None else "the certificate is trusted")
    yield Step("service", failure is None, "it answers" if failure is None else str(failure))
    yield _credentials(address, token, tls, site, timeout)


def _credentials(
    address: Address, token: Token | None, tls: TLS | None, site: MemberRef | None, timeout: float
) -> Step:
    if token is None:
        return Step("credentials", True, "not tried, as no token was given")
    job, member, whom = "", "", "the coordinator or a viewer"
    if site is not None:
        job, member = site.job, site.member
        whom = f"{site.member!r} in job {site.job!r}" if site.job else f"site {site.member!r}"

    def check() -> None:
        with closing(Connection(str(address), 0, token=token, tls=tls)) as connection:
            try:
                connection.check_protocol(job, member, deadline=time.monotonic() + timeout)
            except TimeoutError as error:
                raise ServiceUnavailable(str(error)) from None

    failure = _failure_of(check)
    return Step("credentials", failure is None, str(failure or f"they admit {whom}"))


def _failure_of(action: Callable[[], None]) -> FedScaffoldError | None:
    try:
        action()
    except FedScaffoldError as error:
        return error
    return None


def _connect(name: Name, address: Address, timeout: float, hint: str = "") -> Step:
    try:
        socket.create_connection((address.host, address.port), timeout).close()
    except (socket.gaierror, UnicodeError):
        problem = f"the name {address.host} is not found in DNS"
    except TimeoutError:
        problem = f"{address} does not answer in {timeout:g} s; a firewall may be in the way"
    except OSError as error:
        problem = f"cannot connect to {address}: {error.strerror}"
    else:
        return Step(name, True, f"{address} accepts connections")
    return Step(name, False, problem + hint)


def _connect_proxy(variable: str, url: str, timeout: float) -> Step:
    """Tries the proxy. Its URL may hold a password, so only the host and port are shown."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname:
            proxy = Address(parts.hostname, parts.port or 443)
            return _connect("proxy", proxy, timeout, f"; it is the proxy in {variable}")
    return Step("proxy", False, f"{variable} must have the form http://HOST:PORT")


def _proxy_for(address: Address) -> tuple[str, str] | None:
    """The variable and URL of the proxy that gRPC picks."""
    variable = next((v for v in ("grpc_proxy", "https_proxy", "http_proxy") if v in os.environ), "")
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")  # noqa: SIM112
    if address.is_loopback or not os.environ.get(variable):
        return None
    if any(_covers(entry.strip(), address.host) for entry in exempt if entry.strip()):
        return None
    return variable, os.environ[variable]


def _covers(entry: str, host: str) -> bool:
    with suppress(ValueError):
        if "/" in entry:
            return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return host.endswith(entry.lower())


def _ignored_proxy(address: Address) -> str:
    if address.is_loopback or "HTTPS_PROXY" not in os.environ or "https_proxy" in os.environ:
        return ""
    return "; HTTPS_PROXY is set, but gRPC reads only https_proxy, in lower case"

"""Tells whether a loopback connection comes from the user who runs this process.

Every check asks the system afresh, so no verdict outlives its connection.
"""

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TYPE_CHECKING, Protocol

from fedscaffold._contract.address import Address

if TYPE_CHECKING:
    from psutil import Process

_Host = IPv4Address | IPv6Address
_Connection = tuple[_Host, int, _Host, int]
"""The client's host and port, and then the server's."""

# From Linux's netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_ENDS = struct.Struct("!HH16s16s")
_REQUEST = struct.Struct("=IHH8x BB2xI 36s4xII")  # nlmsghdr and inet_diag_req_v2
_REPLY = struct.Struct("=4xH10x 4x 4s44x 12xII")  # of nlmsghdr and inet_diag_msg


class OwnUser(Protocol):
    async def owns(self, client: Address, server: Address) -> bool:
        """Whether a process of this user has the client's end open. Both hosts are numeric."""


@contextmanager
def own_user() -> Iterator[OwnUser]:
    """The check that suits this system, for use on one event loop."""
    if (kernel := _socket_diagnostics()) is None:
        yield _OwnProcesses()
    else:
        with kernel:
            yield _SocketOwners(kernel)


class _SocketOwners:
    """Asks Linux for one row of /proc/net/tcp. Reading that file would walk every socket."""

    def __init__(self, kernel: socket.socket) -> None:
        self._kernel = kernel

    async def owns(self, client: Address, server: Address) -> bool:
        connection = _connection((client.host, client.port), (server.host, server.port))
        return _owner(self._kernel, connection) == os.geteuid()


class _OwnProcesses:
    """Looks among this user's processes, starting with the one that last had the connection."""

    def __init__(self) -> None:
        import psutil

        self._psutil, self._user = psutil, psutil.Process().username()
        self._owners: dict[_Connection, Process] = {}

    async def owns(self, client: Address, server: Address) -> bool:
        connection = _connection((client.host, client.port), (server.host, server.port))
        return await asyncio.to_thread(self._find, connection)

    def _find(self, wanted: _Connection) -> bool:
        if (last := self._owners.get(wanted)) and wanted in self._connections_of(last):
            return True
        processes = self._psutil.process_iter()
        self._owners = owners = {
            each: process for process in processes for each in self._connections_of(process)
        }
        return wanted in owners

    def _connections_of(self, process: "Process") -> list[_Connection]:
        with suppress(self._psutil.Error, OSError):  # it has ended, or may not be inspected
            if process.username() == self._user:
                sockets = process.net_connections("tcp")
                return [_connection(each.laddr, each.raddr) for each in sockets if each.raddr]
        return []


def _socket_diagnostics() -> socket.socket | None:
    """A line to the kernel, if it knows who owns a trial connection. Some sandboxes do not."""
    if sys.platform != "linux":
        return None
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as trial,
    ):
        kernel.setblocking(False)  # the reply is there when `send` returns
        kernel.connect((0, 0))
        if _owner(kernel, _connection(trial.getsockname(), trial.getpeername())) == os.geteuid():
            return kernel.dup()
    return None


def _owner(kernel: socket.socket, connection: _Connection) -> int | None:
    """The uid of the client's socket, unless no process has it open."""
    client, client_port, server, server_port = connection
    family = socket.AF_INET if client.version == 4 else socket.AF_INET6
    ends = _ENDS.pack(client_port, server_port, client.packed, server.packed)
    header = (_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY))
    kind, ports, uid, inode = _REPLY.unpack(kernel.recv(_REPLY.size).ljust(_REPLY.size))
    # For a connection that is gone, Linux gives any listener on the client's port.
    is_found = kind == _SOCK_DIAG_BY_FAMILY and ports == ends[:4]
    # A socket that is closing has no inode, and its uid may read as root's.
    return uid if is_found and inode else None


def _connection(client: tuple[str, int], server: tuple[str, int]) -> _Connection:
    return _host(client[0]), client[1], _host(server[0]), server[1]


def _host(text: str) -> _Host:
    """A socket for both versions of IP writes 127.0.0.1 as ::ffff:127.0.0.1."""
    host = ip_address(text)
    return getattr(host, "ipv4_mapped", None) or host

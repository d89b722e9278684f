"""Without tokens or a password, only the user who started a server gets an answer from it."""

import asyncio
import json
import os
import re
import socket
import struct
import sys
import threading
from contextlib import AsyncExitStack, ExitStack, contextmanager
from subprocess import PIPE, Popen

import grpc
import pytest

from fedscaffold import Client, Coordinator
from fedscaffold._contract.address import Address
from fedscaffold_service.rpc import admission
from fedscaffold_service.rpc.server import running_service
from fedscaffold_service.security import own_user
from fedscaffold_service.settings import Settings
from testbed.service import ServiceProcess
from tests.support.dashboard import PASSWORD, Visitor, running_dashboard
from tests.support.deployment import on_loop
from tests.support.federation import filled

pytestmark = pytest.mark.usefixtures("no_way_out")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

# The imports come first, since that user may be unable to read this Python's files.
AS_ANOTHER_USER = """
import encodings.idna, json, os, sys
{imports}
os.setgroups([]), os.setgid(54321), os.setuid(54321)
{program}
"""
COORDINATOR = """
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
stub, job = stubs.CoordinatorServiceStub(channel), {"name": sys.argv[2]}

def read():
    replies = stub.ReadVariates(pb.ReadVariatesRequest(job=job, member="a"))
    return list(memoryview(b"".join(each.chunk for each in replies)).cast("d"))

def delete():
    stub.DeleteJob(pb.DeleteJobRequest(job=job))

for attempt in (read, delete):
    try:
        print(json.dumps(attempt()))
    except grpc.RpcError as error:
        print(json.dumps(f"{error.code().name}: {error.details()}"))
"""
BROWSER = """
for headers in map(json.loads, sys.argv[2:]):
    connection = http.client.HTTPConnection(sys.argv[1])
    connection.request("GET", "/updates", headers=headers)
    response = connection.getresponse()
    print(json.dumps([response.status, response.read().decode()]))
"""
CONNECTS_AND_WAITS = """
print(flush=True)
client = socket.create_connection(("127.0.0.1", sys.argv[1]), 9, ("127.0.0.1", int(input())))
sys.stdin.read()
"""


@contextmanager
def another_user(imports, program, *arguments):
    source = AS_ANOTHER_USER.format(imports=imports, program=program)
    command = [sys.executable, "-c", source, *map(str, arguments)]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        yield process
    assert process.returncode == 0


def job_with_a_variate(address, coordinator, name):
    job = coordinator.create_job(name, filled(0), manual=True)
    with Client(address, job=name, name="a") as client:
        job.open_round()
        client.fetch_round().submit(filled(1), variate=filled(7))
        job.close_round()
    return job


def read_a_variate_and_delete(address, job):
    imports = "from fedscaffold.v1 import coordinator_pb2 as pb, coordinator_pb2_grpc as stubs"
    with another_user(f"import grpc; {imports}", COORDINATOR, address, job.name) as other:
        return list(map(json.loads, other.stdout))


def browse(visitor, *headers):
    with another_user(
        "import http.client", BROWSER, visitor.address, *map(json.dumps, headers)
    ) as other:
        return list(map(json.loads, other.stdout))


@needs_root
def test_another_user_neither_reads_a_variate_nor_deletes_a_job(service, coordinator, job_name):
    job = job_with_a_variate(service.address, coordinator, job_name)
    reading, deleting = read_a_variate_and_delete(service.address, job)
    assert reading == deleting
    assert re.match("PERMISSION_DENIED: .* only the user .* --credentials .* --insecure", reading)
    assert job.variates("a")["w"].tolist() == [7, 7, 7]


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--insecure"]])
def test_serve_lets_another_user_in_only_with_insecure(tmp_path, flags):
    with ServiceProcess(tmp_path / "state", *flags) as served, Coordinator(served.address) as own:
        job = job_with_a_variate(served.address, own, "j")
        variate, _ = read_a_variate_and_delete(served.address, job)
        assert (variate == [7, 7, 7], not own.jobs()) == (bool(flags), bool(flags))
        assert ("every user of this machine" in served.log.read_text()) == bool(flags)


def test_a_call_whose_caller_has_hung_up_is_not_logged_as_a_refusal(service, caplog, monkeypatch):
    asked, ended = threading.Event(), threading.Event()

    async def nobody_holds(*_):
        asyncio.current_task().add_done_callback(lambda _: ended.set())
        asked.set()
        return False

    monkeypatch.setattr(admission, "_HANG_UP_SECONDS", 60)
    for kind in (own_user._SocketOwners, own_user._OwnProcesses):
        monkeypatch.setattr(kind, "owns", nobody_holds)
    with grpc.insecure_channel(service.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream("/fedscaffold.v1.CoordinatorService/ListJobs")(b"")
        assert asked.wait(30)
    assert ended.wait(30)
    assert (call.code(), caplog.messages) == (grpc.StatusCode.CANCELLED, [])


@needs_root
@pytest.mark.slow
def test_another_user_cannot_read_the_dashboard_even_by_naming_an_own_connection(service, federate):
    name = federate().job.name
    with running_dashboard("--address", service.address) as url:
        visitor = Visitor(url)
        assert name in visitor.request("/updates").text
        with socket.create_connection(tuple(visitor.address.split(":"))) as own:
            forwarded = {"X-Forwarded-For": "{}:{}".format(*own.getsockname())}
            answers = browse(visitor, {}, forwarded)
    assert [status for status, _ in answers] == [403, 403]
    assert all("--password-file" in text and name not in text for _, text in answers)


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize(("flags", "password"), [(["--insecure"], None), ([], PASSWORD)])
def test_insecure_or_a_login_opens_the_dashboard_to_others(service, federate, flags, password):
    name = federate().job.name
    with running_dashboard("--address", service.address, *flags, password=password) as url:
        (visitor := Visitor(url)).request("/", {"password": PASSWORD})
        ((status, text),) = browse(visitor, visitor.headers)
    assert (status, name in text) == (200, True)


@pytest.fixture(params=["kernel", pytest.param("processes", marks=pytest.mark.slow)])
def owns(request, monkeypatch):
    """Each way of telling, as a function of a connection's two ends."""
    if request.param == "processes":
        monkeypatch.setattr(own_user, "_socket_diagnostics", lambda: None)
    with own_user.own_user() as user:
        yield lambda *ends: asyncio.run(user.owns(*(Address(*end[:2]) for end in ends)))


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        yield listening


def connect_from_a_port_of_its_own(server):
    """Without a `bind`, it may share its port with others, who keep it from being bound again."""
    return socket.create_connection(server, source_address=("127.0.0.1", 0))


def reset(client):
    """Frees its port at once."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def needs_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")


@pytest.mark.parametrize(
    ("served", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_an_own_connection_counts_in_each_form_and_only_to_its_server(owns, served, dialled):
    if ":" in dialled:
        needs_ipv6()
    family = socket.AF_INET6 if ":" in served else socket.AF_INET
    with ExitStack() as stack:
        server, other = (
            stack.enter_context(socket.create_server((served, 0), family=family)).getsockname()
            for _ in range(2)
        )
        client = stack.enter_context(socket.create_connection((dialled, server[1]))).getsockname()
        assert owns(client, server)
        assert owns((served, client[1]), server)
        assert not owns(client, other)


def test_a_closing_connection_is_nobodys(owns, listener):
    with socket.create_connection(server := listener.getsockname()) as client:
        accepted, end = listener.accept()
        client.shutdown(socket.SHUT_WR)
        assert owns(end, server)
    with accepted:
        assert not owns(end, server)
    assert not owns(end, server)


def test_an_own_listener_does_not_vouch_for_a_connection_that_had_its_port(owns, listener):
    client = connect_from_a_port_of_its_own(server := listener.getsockname())
    end = client.getsockname()
    reset(client)
    with socket.create_server(end):
        assert not owns(end, server)


@needs_root
def test_a_verdict_does_not_pass_to_the_next_user_of_the_port(owns, listener):
    client = connect_from_a_port_of_its_own(server := listener.getsockname())
    end = client.getsockname()
    with another_user("import socket", CONNECTS_AND_WAITS, server[1]) as other:
        other.stdout.readline()  # it has started, so the port will be free for a moment only
        with listener.accept()[0]:
            assert owns(end, server)
            reset(client)
        print(end[1], file=other.stdin, flush=True)
        accepted, peer = listener.accept()
        with accepted:
            assert peer == end
            assert not owns(end, server)


@pytest.mark.parametrize(
    ("served", "dialled"), [("localhost", "127.0.0.1"), ("localhost", "::1"), ("::1", "::1")]
)
def test_its_user_reaches_a_service_by_each_name_of_loopback(tmp_path, served, dialled):
    if ":" in dialled:
        needs_ipv6()
    settings = Settings(listen=Address(served, 0), state_dir=tmp_path)
    stack = AsyncExitStack()
    port = on_loop(stack.enter_async_context(running_service(settings))).address.port
    try:
        with Coordinator(str(Address(dialled, port)), retry_timeout=0) as coordinator:
            assert coordinator.jobs() == []
    finally:
        on_loop(stack.aclose())

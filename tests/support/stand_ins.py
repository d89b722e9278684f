"""Servers on loopback that play what a site may meet on its way to the service."""

import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from fedscaffold._contract.wire import PROTOCOL
from fedscaffold.v1.aggregation_pb2 import CheckAccessResponse


@contextmanager
def grpc_server(certificate=None, client_ca=None, calls=None):
    """Answers health checks, CheckAccess and ListJobs, whose metadata it appends to `calls`."""

    def list_jobs(request, context):
        if calls is not None:
            calls.append(dict(context.invocation_metadata()))
        return iter(())

    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    methods = {"ListJobs": grpc.unary_stream_rpc_method_handler(list_jobs)}
    access = CheckAccessResponse(protocol=PROTOCOL).SerializeToString()
    checks = {"CheckAccess": grpc.unary_unary_rpc_method_handler(lambda *_: access)}
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler("fedscaffold.v1.CoordinatorService", methods),
            grpc.method_handlers_generic_handler("fedscaffold.v1.AggregationService", checks),
        ]
    )
    if certificate is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        roots = client_ca and client_ca.cert_pem.bytes()
        credentials = grpc.ssl_server_credentials([pair], roots, client_ca is not None)
        port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@contextmanager
def dead_port(*, accepts=False):
    """A port of ours that refuses connections, or accepts them and says nothing."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if accepts:
            held.listen()
        yield f"127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def http_proxy(service, status=200):
    """Tunnels every CONNECT to `service`, whatever name it asks for. Gives its URL and log."""
    requests = []

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            if not (line := self.rfile.readline()):
                return
            requests.append(line.decode().split()[1])
            while self.rfile.readline().strip():
                pass
            self.wfile.write(f"HTTP/1.0 {status} X\r\n\r\n".encode())
            if status == 200:
                with socket.create_connection(("127.0.0.1", service.split(":")[1])) as upstream:
                    back = threading.Thread(target=copy, args=(upstream, self.request), daemon=True)
                    back.start()
                    copy(self.request, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", requests
        finally:
            proxy.shutdown()


@contextmanager
def balancer_without_a_backend():
    """Accepts each connection and hangs up, as Docker's port does while its container restarts."""
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as balancer:
        threading.Thread(target=balancer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{balancer.server_address[1]}"
        finally:
            balancer.shutdown()

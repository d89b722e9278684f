"""A gRPC proxy on loopback that loses one answer, after the service has given it."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.support.puppet import CALL_SECONDS, open_channel


class Relay(grpc.GenericRpcHandler):
    def __init__(self, upstream):
        self._channel, self._losses = open_channel(upstream), {}
        self.lost = []
        """The methods whose answers it has lost, and what was done before each retry."""
        self._server = grpc.server(
            ThreadPoolExecutor(4), [self], options=[("grpc.so_reuseport", 0)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def lose(self, method, meanwhile):
        """The method's next call succeeds, `meanwhile` runs, and the caller hears of an outage."""
        self._losses[method] = meanwhile

    def service(self, handler_call_details):
        path = handler_call_details.method
        method = path.rsplit("/", 1)[1]

        def forward(requests, context):
            metadata = [each for each in context.invocation_metadata() if each.key != "user-agent"]
            call = self._channel.stream_stream(path)
            try:
                answers = list(call(iter(list(requests)), CALL_SECONDS, metadata))
            except grpc.RpcError as failure:
                context.set_trailing_metadata(failure.trailing_metadata())
                context.abort(failure.code(), failure.details())
            if meanwhile := self._losses.pop(method, None):
                self.lost.append((method, meanwhile()))
                context.abort(grpc.StatusCode.UNAVAILABLE, "the answer was lost")
            yield from answers

        return grpc.stream_stream_rpc_method_handler(forward)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()
        self._channel.close()

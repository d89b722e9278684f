"""A proxy on loopback that stands for the service's operator: it reads all, and may change it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from google.protobuf.message_factory import GetMessageClass

from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2
from tests.support.puppet import CALL_SECONDS, open_channel

_METHODS = pb.DESCRIPTOR.services_by_name["AggregationService"].methods_by_name


class Cut(Exception):
    """Raised by a hook, to break the call there."""


@dataclass
class Seen:
    method: str
    requests: list
    answers: list

    @property
    def first(self):
        """The request, or the upload's header."""
        return getattr(self.requests[0], "header", self.requests[0])

    @property
    def member(self):
        return self.first.member

    @property
    def sent(self):
        return b"".join(getattr(each, "chunk", b"") for each in self.requests)

    @property
    def step(self):
        """Its place in a masked sum, if it has one."""
        if self.method == "FollowSum":
            if self.answers:
                return masking_pb2.SumAction.Name(self.answers[0].step.action)[11:].lower()
            return "seed" if self.first.seed else None
        if self.method == "SubmitUpdate" and self.first.HasField("words"):
            return "words"
        is_offer = self.method.startswith("Submit") and self.first.HasField("offer")
        return "offer" if is_offer else None


class Middle(grpc.GenericRpcHandler):
    """`before` gets each call ahead of the service, and `after` gets it with the answers."""

    def __init__(self, upstream=None):
        self.seen, self._channel = [], upstream and open_channel(upstream)
        self.before = self.after = lambda call: None
        self._server = grpc.server(
            ThreadPoolExecutor(32), [self], options=[("grpc.so_reuseport", 0)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def point_at(self, upstream):
        old, self._channel = self._channel, open_channel(upstream)
        if old:
            old.close()

    def service(self, handler_call_details):
        path = handler_call_details.method
        method = _METHODS.get(path.rsplit("/", 1)[1])
        if method is None:
            return None
        request, answer = map(GetMessageClass, (method.input_type, method.output_type))
        upstream = self._channel.stream_stream(path, request.SerializeToString, answer.FromString)

        def forward(requests, context):
            self.seen.append(call := Seen(method.name, list(requests), []))
            try:
                self.before(call)
                if not call.answers:
                    pending = upstream(iter(call.requests), CALL_SECONDS)
                    context.add_callback(pending.cancel)
                    call.answers = list(pending)
                self.after(call)
            except (Cut, ValueError):  # the second is for a channel that was closed
                context.abort(grpc.StatusCode.UNAVAILABLE, "the call was cut")
            except grpc.RpcError as failure:
                context.set_trailing_metadata(failure.trailing_metadata() or ())
                context.abort(failure.code(), failure.details())
            yield from call.answers

        return grpc.stream_stream_rpc_method_handler(
            forward, request.FromString, answer.SerializeToString
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()
        self._channel.close()

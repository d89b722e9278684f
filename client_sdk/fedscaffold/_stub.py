"""Like a generated stub, except that chunks pass by protobuf: bytes go out, and views come in."""

from functools import partial
from types import SimpleNamespace

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import MethodDescriptorProto
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from fedscaffold._wire import chunk_in


def stub(channel: grpc.Channel, file: FileDescriptor) -> SimpleNamespace:
    """For the one service in `file`."""
    (service,) = file.services_by_name.values()
    methods = {}
    for method in service.methods:
        described, reply = MethodDescriptorProto(), GetMessageClass(method.output_type)
        method.CopyToProto(described)
        streams = (described.client_streaming, described.server_streaming)
        call = getattr(channel, "_".join("stream" if each else "unary" for each in streams))
        has_chunks = "chunk" in method.output_type.fields_by_name
        parse = partial(_chunk_or_message, reply) if has_chunks else reply.FromString
        methods[method.name] = call(f"/{service.full_name}/{method.name}", _serialized, parse)
    return SimpleNamespace(**methods)


def _serialized(request: Message | bytes) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()


def _chunk_or_message(kind: type[Message], data: bytes) -> Message | memoryview:
    return chunk_in(data) or kind.FromString(data)

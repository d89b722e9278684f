"""Checks the fields of requests, and turns them into plain values."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from google.protobuf.message import Message

from fedscaffold._contract.checks import Refusal, optional_examples, quoted
from fedscaffold._contract.manifest import (
    Manifest,
    TensorSpec,
    differences,
    summarised,
    within_size_limit,
)
from fedscaffold._contract.messages import from_message
from fedscaffold._contract.options import (
    OPTIONS,
    JobOptions,
    checked_values,
    options_from_proto,
    proto_field,
    with_options,
)
from fedscaffold._contract.records import Evaluation, ModelChoice, Participant
from fedscaffold._contract.wire import unknown_fields
from fedscaffold.errors import InvalidOption, InvalidRequest, InvalidUpdate
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold_service.jobs.registry import NewJob
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.records import Member
from fedscaffold_service.rules.tickets import Ticket

_LONGEST_ID = 64


class NamesJob(Protocol):
    @property
    def job(self) -> aggregation_pb2.JobRef: ...


class NamesMember(NamesJob, Protocol):
    member: str


class HasRequestId(Protocol):
    request_id: str


def new_job(
    header: coordinator_pb2.JobHeader, limits: Limits, identity_of: Callable[[str], str | None]
) -> NewJob:
    name = limits.name(header.name, "job")
    count = len(header.manifest.tensors) + len(header.manifest.tied)
    limits.check("max_tensors", count, "the number of tensors")
    manifest = Manifest.from_proto(within_size_limit(header.manifest))
    manifest.check()
    for tensor in [*(spec.name for spec in manifest.tensors), *manifest.tied]:
        limits.name(tensor, "tensor")
    limits.check("max_model_bytes", sum(s.nbytes for s in manifest.tensors), "the model's bytes")
    _refuse_newer(header)
    options = with_options(JobOptions(), _options(header.options))
    manifest = manifest.correcting(options.corrected)
    limits.check("max_members", len(header.sites), "the number of sites")
    sites = dict.fromkeys(limits.name(site, "site") for site in header.sites)
    members = tuple(Member(site, "invited", identity=identity_of(site)) for site in sites)
    return NewJob(
        name,
        manifest,
        options,
        header.initial_variates,
        header.exist_ok,
        request_id(header),
        members,
    )


def request_id(request: HasRequestId) -> str:
    return short_id(request.request_id, "request_id")


def short_id(text: str, field: str) -> str:
    if len(text) > _LONGEST_ID:
        raise InvalidRequest(f"{field} has more than {_LONGEST_ID} characters")
    return text


def model_choice(
    request: aggregation_pb2.FetchModelRequest | coordinator_pb2.ForkJobRequest,
) -> ModelChoice:
    if request.best or request.average:
        return "best" if request.best else "average"
    return request.model if request.HasField("model") else None


def option_changes(
    request: coordinator_pb2.ConfigureJobRequest | coordinator_pb2.ForkJobRequest,
) -> dict[str, Any]:
    names, given = {proto_field(name): name for name in OPTIONS}, _options(request.options)
    if unknown := [field for field in request.fields if field not in names]:
        raise InvalidOption(f"there is no option {quoted(unknown[0])}")
    values = vars(JobOptions()) | checked_values(given)
    return {names[field]: values[names[field]] for field in request.fields}


def examples(
    request: aggregation_pb2.EnrollRequest
    | aggregation_pb2.UpdateHeader
    | coordinator_pb2.EnrollMemberRequest,
    least: int = 1,
    refusal: Refusal = InvalidRequest,
) -> int | None:
    given = request.examples if request.HasField("examples") else None
    return optional_examples(given, least, refusal)


def ticket(message: aggregation_pb2.Ticket, limits: Limits) -> Ticket:
    if not message.member:
        raise InvalidUpdate("the ticket is missing; echo the one that FetchRound gave")
    member = limits.name(message.member, "member")
    return Ticket(message.instance, message.round, message.attempt, member, message.enrolment)


def check_tensors(header: aggregation_pb2.UpdateHeader, manifest: Manifest) -> None:
    if header.tensors == manifest.uploaded_protos:
        return
    # One past the job's count is enough to name a tensor that should not be there.
    listed = header.tensors[: len(manifest.uploaded) + 1]
    given = [TensorSpec.from_proto(spec, InvalidUpdate) for spec in listed]
    if problems := differences(manifest.uploaded, given):
        raise InvalidUpdate(summarised(problems))
    for have, want in zip(given, manifest.uploaded, strict=True):
        if have.name != want.name:
            raise InvalidUpdate(f"tensor {quoted(have.name)} is out of the manifest's order")


def participant(header: aggregation_pb2.UpdateHeader, name: str, limits: Limits) -> Participant:
    """What a site says about its update."""
    spent = header.privacy
    if not (0 <= spent.epsilon < math.inf and 0 <= spent.delta <= 1):
        raise InvalidUpdate("privacy needs a finite epsilon of at least 0, and delta in [0, 1]")
    checked = metrics(header.metrics, limits, InvalidUpdate)
    examples(header, 0, InvalidUpdate)
    return from_message(Participant, header, name=name, metrics=checked)


def evaluation(request: aggregation_pb2.SubmitEvaluationRequest, limits: Limits) -> Evaluation:
    if not math.isfinite(request.loss):
        raise InvalidRequest(f"the evaluation's loss is {request.loss}, not a finite number")
    optional_examples(request.examples, 1)
    return from_message(Evaluation, request, metrics=metrics(request.metrics, limits), sums={})


def metrics(
    values: Mapping[str, float], limits: Limits, refusal: Refusal = InvalidRequest
) -> dict[str, float]:
    limits.check_metrics(values)
    for name, value in values.items():
        if not math.isfinite(value):
            raise refusal(f"the metric {quoted(name)} is {value}, not a finite number")
    return {limits.name(name, "metric"): value for name, value in sorted(values.items())}


def _options(message: coordinator_pb2.JobOptions) -> dict[str, Any]:
    _refuse_newer(message)
    _refuse_newer(message.keep_best)
    _refuse_newer(message.corrected)
    return options_from_proto(message)


def _refuse_newer(message: Message) -> None:
    if numbers := unknown_fields(message):
        raise InvalidOption(
            f"this service does not know field {numbers[0]} of {message.DESCRIPTOR.name}; "
            "leave that option out, or have the operator upgrade fedscaffold"
        )

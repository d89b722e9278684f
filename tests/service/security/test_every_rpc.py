"""Every RPC that the service describes, against every kind of caller."""

import grpc
import pytest
import trustme
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from tests.support.deployment import WEIGHTS, Deployment, bearer
from tests.support.site_certificates import issue

SITES, COORDINATOR = "fedscaffold.v1.AggregationService", "fedscaffold.v1.CoordinatorService"
HEALTH, REFLECTION = "grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"
METHODS = [
    method
    for name in (SITES, COORDINATOR, HEALTH, REFLECTION)
    for method in descriptor_pool.Default().FindServiceByName(name).methods
]
HEARTBEAT = next(method for method in METHODS if method.name == "Heartbeat")

ADMITTED, UNKNOWN, DENIED = "admitted", StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED
# For the sites' service, the coordinator's and reflection. Each request names member "a".
EXPECTED = {
    "none": (UNKNOWN, UNKNOWN, UNKNOWN),
    "not a bearer": (UNKNOWN, UNKNOWN, UNKNOWN),
    "empty": (UNKNOWN, UNKNOWN, UNKNOWN),
    "wrong": (UNKNOWN, UNKNOWN, UNKNOWN),
    "wrong secret": (UNKNOWN, UNKNOWN, UNKNOWN),
    "renamed": (UNKNOWN, UNKNOWN, UNKNOWN),
    "replaced": (UNKNOWN, UNKNOWN, UNKNOWN),
    "revoked": (UNKNOWN, UNKNOWN, UNKNOWN),
    "evicted": (UNKNOWN, UNKNOWN, UNKNOWN),
    "earlier job of that name": (UNKNOWN, UNKNOWN, UNKNOWN),
    "another site": (DENIED, DENIED, ADMITTED),
    "another job": (DENIED, DENIED, ADMITTED),
    "site": (ADMITTED, DENIED, ADMITTED),
    "identity": (ADMITTED, DENIED, ADMITTED),
    "identity, with the site's certificate": (ADMITTED, DENIED, ADMITTED),
    "identity, with another site's certificate": (DENIED, DENIED, DENIED),
    "identity, with a wrong secret": (UNKNOWN, UNKNOWN, UNKNOWN),
    "identity, renamed": (UNKNOWN, UNKNOWN, UNKNOWN),
    "identity, replaced": (UNKNOWN, UNKNOWN, UNKNOWN),
    "identity, revoked": (UNKNOWN, UNKNOWN, UNKNOWN),
    "identity, of another site": (DENIED, DENIED, ADMITTED),
    "identity, only in another job": (DENIED, DENIED, ADMITTED),
    "identity, in an earlier job of that name": (DENIED, DENIED, ADMITTED),
    "identity, revoked from the job": (DENIED, DENIED, ADMITTED),
    "identity, evicted": (DENIED, DENIED, ADMITTED),
    "admin": (ADMITTED, ADMITTED, ADMITTED),
    "viewer": (DENIED, DENIED, ADMITTED),
    "viewer with a site's certificate": (DENIED, DENIED, DENIED),
    "site's certificate": (ADMITTED, DENIED, ADMITTED),
    "another site's certificate": (DENIED, DENIED, ADMITTED),
    "another job's certificate": (DENIED, DENIED, ADMITTED),
    "evicted site's certificate": (DENIED, DENIED, DENIED),
    "another site's certificate with the token": (DENIED, DENIED, DENIED),
}
VIEWER_READS = {"ListJobs", "GetJob", "WatchJob", "ListMembers", "ReadHistory", "ReadEvaluations"}
VIEWER_READS |= {"ListEvaluations"}

pytestmark = pytest.mark.usefixtures("no_way_out")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, ca):
    root = tmp_path_factory.mktemp("walk")
    ca.cert_pem.write_to_path(root / "sites.crt")
    with Deployment(root, client_ca=root / "sites.crt", admin_tls=issue(ca)) as deployment:
        yield deployment


def status_of(channel, metadata, method, job):
    request = GetMessageClass(method.input_type)()
    target = request.header if "header" in method.input_type.fields_by_name else request
    fields = target.DESCRIPTOR.fields_by_name
    if "job" in fields:
        target.job.name = job
    if "member" in fields:
        target.member = "a"
    if target is not request:
        target.SetInParent()
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    try:
        list(call(iter([request.SerializeToString()]), metadata=metadata, timeout=60))
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK


def caller_of(kind, deployment, ca, name):
    """Makes a finished job, in which no call waits, and gives the caller's channel and metadata."""
    create = deployment.coordinator.create_job
    earlier = create(name, WEIGHTS)
    earlier_token = earlier.issue_token("a")
    earlier.delete()
    job, other = create(name, WEIGHTS), create(f"{name}-other", WEIGHTS)
    job.enroll("a")
    job.enroll("b")
    replaced, token, neighbour = job.issue_token("a"), job.issue_token("a"), job.issue_token("b")
    job.finish()
    tokens = {
        "empty": "",
        "wrong": "fedscaffold-admin." + "x" * 43,
        "wrong secret": token[:-43] + "x" * 43,
        "renamed": token[:-43] + neighbour[-43:],
        "replaced": replaced,
        "earlier job of that name": earlier_token,
        "another site": neighbour,
        "another job": other.issue_token("a"),
        "admin": deployment.admin_token,
        **dict.fromkeys(["viewer", "viewer with a site's certificate"], deployment.viewer_token),
        **dict.fromkeys(["revoked", "evicted", "site"], token),
        "another site's certificate with the token": token,
    }
    certified = {
        "site's certificate": f"{name}/a",
        "viewer with a site's certificate": f"{name}/a",
        "evicted site's certificate": f"{name}/a",
        "another site's certificate": f"{name}/b",
        "another site's certificate with the token": f"{name}/b",
        "another job's certificate": f"{name}-other/a",
    }
    uri = f"fedscaffold://site/{certified[kind]}" if kind in certified else None
    channel = deployment.channel(**issue(ca, uri))
    metadata = bearer(tokens[kind]) if kind in tokens else []
    if kind == "not a bearer":
        metadata = [("authorization", f"Basic {token}")]
    if kind in ("revoked", "evicted", "evicted site's certificate"):
        assert status_of(channel, metadata, HEARTBEAT, name) == StatusCode.OK
        (job.revoke_token if kind == "revoked" else job.evict)("a")
    return channel, metadata


def identity_of(kind, deployment, ca, name):
    """As `caller_of`, for the identity "a"."""
    coordinator, how = deployment.coordinator, kind.partition(", ")[2]
    replaced, token, neighbour = map(coordinator.issue_token, "aab")
    coordinator.create_job(name, WEIGHTS, sites=["a"]).delete()
    coordinator.create_job(f"{name}-other", WEIGHTS, sites=["a"])
    is_admitted = how not in ("only in another job", "in an earlier job of that name")
    job = coordinator.create_job(name, WEIGHTS, sites=["a", "b"] if is_admitted else ["b"])
    job.enroll("a")
    job.finish()
    tokens = {
        "with a wrong secret": token[:-43] + "x" * 43,
        "renamed": token[:-43] + neighbour[-43:],
        "replaced": replaced,
        "of another site": neighbour,
    }
    certified = {"with the site's certificate": "a", "with another site's certificate": "b"}
    uri = f"fedscaffold://site/{name}/{certified[how]}" if how in certified else None
    channel, metadata = deployment.channel(**issue(ca, uri)), bearer(tokens.get(how, token))
    endings = {
        "revoked": coordinator.revoke_token,
        "revoked from the job": job.revoke_token,
        "evicted": job.evict,
    }
    if how in endings:
        assert status_of(channel, metadata, HEARTBEAT, name) == StatusCode.OK
        endings[how]("a")
    return channel, metadata


@pytest.mark.parametrize("kind", EXPECTED)
def test_each_rpc_admits_exactly_its_callers(guarded, ca, job_name, kind):
    channel, metadata = (identity_of if kind.startswith("identity") else caller_of)(
        kind, guarded, ca, job_name
    )
    by_service = dict(zip((SITES, COORDINATOR, REFLECTION), EXPECTED[kind], strict=True))
    expected, actual = {}, {}
    # The admin's walk would otherwise remove what its later calls name.
    for method in sorted(METHODS, key=lambda m: (m.name == "DeleteJob", m.name == "EvictMember")):
        status = status_of(channel, metadata, method, job_name)
        if (service := method.containing_service.full_name) == HEALTH:
            wanted = StatusCode.OK if method.name == "Check" else StatusCode.UNIMPLEMENTED
        else:
            is_a_view = kind == "viewer" and method.name in VIEWER_READS
            wanted = ADMITTED if is_a_view else by_service[service]
            if status.name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"):
                status = ADMITTED
        expected[method.full_name], actual[method.full_name] = wanted, status
    assert actual == expected


def test_the_walk_covers_every_service_that_is_served(guarded, ca):
    reflection = ServerReflectionStub(guarded.channel(**issue(ca)))
    requests = [
        ServerReflectionRequest(list_services=""),
        ServerReflectionRequest(file_containing_symbol=SITES),
    ]
    listed, file = reflection.ServerReflectionInfo(
        iter(requests), metadata=bearer(guarded.admin_token)
    )
    served = {service.name for service in listed.list_services_response.service}
    assert served == {method.containing_service.full_name for method in METHODS}
    first = file.file_descriptor_response.file_descriptor_proto[0]
    assert descriptor_pb2.FileDescriptorProto.FromString(first).package == "fedscaffold.v1"


def test_a_certificate_from_another_ca_gets_no_connection(guarded, job_name):
    channel = guarded.channel(**issue(trustme.CA(), f"fedscaffold://site/{job_name}/a"))
    statuses = {status_of(channel, bearer(guarded.admin_token), m, job_name) for m in METHODS}
    assert statuses == {StatusCode.UNAVAILABLE}

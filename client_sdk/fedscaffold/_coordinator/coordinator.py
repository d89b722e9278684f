"""Creates and finds jobs."""

import dataclasses
import logging
import uuid
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Self

from numpy.typing import ArrayLike

from fedscaffold._contract.arrays import as_arrays, describe, variates_in_order
from fedscaffold._contract.checks import checked_name, checked_patterns, listed, quoted
from fedscaffold._contract.credentials import TLS, Token
from fedscaffold._contract.manifest import Manifest, within_size_limit
from fedscaffold._contract.messages import from_message
from fedscaffold._contract.options import (
    JobOptions,
    changed_options,
    check_needs_no_model,
    options_from_proto,
    options_to_proto,
    with_options,
)
from fedscaffold._contract.records import SiteIdentity
from fedscaffold._contract.wire import unknown_fields
from fedscaffold._coordinator.job import Job
from fedscaffold._transport.connection import Connection, connect
from fedscaffold._transport.streams import upload
from fedscaffold.errors import InvalidOption, InvalidRequest
from fedscaffold.v1 import coordinator_pb2 as pb
from fedscaffold.v1.aggregation_pb2 import CheckAccessRequest, JobRef

_log = logging.getLogger("fedscaffold")


class Coordinator:
    """A connection for the engineer who runs jobs.

    Args:
        address: The service's HOST:PORT, or its replicas' as a list or separated by commas.
        token: The admin or the viewer token, or the `Path` of a file that holds it.
        tls: True to trust the system's roots, or a `TLS`.
        retry_timeout: Seconds for which a call rides out an unreachable service; None for ever.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        token: Token | None = None,
        tls: TLS | bool | None = None,
        retry_timeout: float | None = 600.0,
    ) -> None:
        self._connection = connect(address, retry_timeout, token=token, tls=tls)
        self._stub = self._connection.coordinator

    def create_job(
        self,
        name: str,
        weights: Mapping[str, ArrayLike],
        *,
        buffers: Iterable[str] = (),
        frozen: Iterable[str] = (),
        tied: Mapping[str, str] | None = None,
        local: Iterable[str] = (),
        settings: Mapping[str, str] | None = None,
        initial_variates: Mapping[str, ArrayLike] | None = None,
        sites: Iterable[str] = (),
        exist_ok: bool = False,
        **options: Any,
    ) -> Job:
        """Starts a job whose model 0 is `weights`. `JobOptions` lists the options.

        Args:
            buffers: Tensors that are averaged and not trained, as integer ones always are.
            frozen: Tensors that never change.
            tied: Maps an alias to the tensor whose values it shares.
            local: Glob patterns of the tensors that stay on each site, and so are not in `weights`.
            settings: What else sites' models must agree on. `fedscaffold.torch` fills it in.
            sites: The members that the job waits for. On a service with tokens, each needs an
                identity from `issue_token`.
            exist_ok: Reopens a job of this name as it stands, if its tensors' names, shapes,
                dtypes and kinds and its fixed options are these. Raises JobExists otherwise.
        """
        wanted = with_options(JobOptions(), options)
        if isinstance(sites, str) or not isinstance(sites, Iterable):
            raise InvalidRequest(f"sites must be a list of names, not {quoted(sites)}")
        tensors = as_arrays(weights, "weights", InvalidRequest)
        manifest = describe(tensors, buffers, frozen, {} if tied is None else tied)
        if not manifest.tensors:
            check_needs_no_model(wanted)
        manifest = dataclasses.replace(
            manifest, local=checked_patterns(local, "local"), settings=_checked_settings(settings)
        )
        manifest = manifest.correcting(wanted.corrected)
        _check_none_is_local(manifest)
        arrays = [tensors[spec.name] for spec in manifest.tensors]
        if initial_variates is not None:
            arrays += variates_in_order(
                initial_variates, manifest, "initial_variates", InvalidRequest
            )
        sent = changed_options(wanted)
        if wanted.server_optimizer != "sgd":  # which must have its rate, even if that is 1
            sent["server_learning_rate"] = wanted.server_learning_rate
        header = pb.JobHeader(
            name=checked_name(name, "job"),
            manifest=within_size_limit(manifest.to_proto()),
            options=options_to_proto(sent),
            initial_variates=initial_variates is not None,
            sites=[checked_name(site, "site") for site in sites],
            exist_ok=exist_ok,
            request_id=uuid.uuid4().hex,
        )
        if wanted.sums and not wanted.min_clients and 0 < len(header.sites) < wanted.min_sum_sites:
            raise InvalidOption(
                f"a total must cover {wanted.min_sum_sites} sites, and this job names "
                f"{len(header.sites)}; name more, or lower min_sum_sites and accept that a site "
                "may then work out another's sums"
            )
        status = self._connection.call(
            lambda: self._stub.CreateJob(upload(pb.CreateJobRequest, header, arrays))
        ).status
        actual = vars(JobOptions(**options_from_proto(status.options)))
        if kept := {key: actual[key] for key in options if actual[key] != getattr(wanted, key)}:
            _log.warning("job %r exists and keeps %s; configure() changes that", name, kept)
        if wanted.sums and wanted.min_clients and wanted.min_clients < wanted.min_sum_sites:
            _log.warning(
                "job %r will wait for %d sites, not %d, since min_sum_sites asks for as many",
                name,
                wanted.min_sum_sites,
                wanted.min_clients,
            )
        if wanted.keep_best and wanted.fraction < 1:
            _log.warning(
                "job %r samples its sites, and keep_best compares only models that the same sites "
                "scored; score each model yourself, and give that to job.record_metrics",
                name,
            )
        job = self._handle(status)
        if header.sites and exist_ok:
            members = job.status().members
            if lacking := [site for site in header.sites if site not in members]:
                _log.warning("job %r exists without %s; add_site() adds one", name, listed(lacking))
        return job

    def job(self, name: str) -> Job:
        request = pb.GetJobRequest(job=JobRef(name=checked_name(name, "job")))
        return self._handle(self._connection.call(lambda: self._stub.GetJob(request)).status)

    def jobs(self) -> list[Job]:
        """Every job, by name."""
        replies = self._connection.call(lambda: list(self._stub.ListJobs(pb.ListJobsRequest())))
        return [self._handle(reply.status) for reply in replies]

    def issue_token(self, name: str) -> str:
        """The token of a site's one identity for this service, in place of any that it had.

        It admits that name to the jobs that have it in `sites`, or add it with `Job.add_site`.
        """
        request = pb.IssueIdentityRequest(site=checked_name(name, "site"))
        return self._connection.call(lambda: self._stub.IssueIdentity(request)).token

    def revoke_token(self, name: str) -> None:
        """Shuts a site's identity out of every job, until `issue_token`. It keeps its variates."""
        request = pb.RevokeIdentityRequest(site=checked_name(name, "site"))
        self._connection.call(lambda: self._stub.RevokeIdentity(request))

    def sites(self) -> list[SiteIdentity]:
        """Every site that has an identity, by name."""
        request = pb.ListIdentitiesRequest()
        found = self._connection.call(lambda: list(self._stub.ListIdentities(request)))
        return [from_message(SiteIdentity, reply) for reply in found]

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Coordinator at {self._connection.address}>"

    def _handle(self, status: pb.JobStatus) -> Job:
        if unknown_fields(status.options):
            _log.warning("job %r has options that only a newer fedscaffold can show", status.name)
        return Job(self._connection, JobRef(name=status.name, instance=status.instance))


def connection_of(handle: Coordinator | Job) -> Connection:
    return handle._connection  # noqa: SLF001


def max_model_bytes(coordinator: Coordinator) -> int:
    connection = connection_of(coordinator)
    access = connection.call(lambda: connection.aggregation.CheckAccess(CheckAccessRequest()))
    return access.max_model_bytes


def _checked_settings(settings: Mapping[str, str] | None) -> Mapping[str, str]:
    if settings is None:
        return {}
    if isinstance(settings, Mapping) and all(
        isinstance(text, str) for pair in settings.items() for text in pair
    ):
        return settings
    raise InvalidRequest(
        f"settings must map names to texts, such as {{'alpha': '16'}}, not {quoted(settings)}"
    )


def _check_none_is_local(manifest: Manifest) -> None:
    names = [*(spec.name for spec in manifest.tensors), *manifest.tied]
    if shared := [name for name in names if any(fnmatchcase(name, p) for p in manifest.local)]:
        raise InvalidRequest(f"{listed(shared)} cannot be both local and in the job's weights")

"""Runs one workload on each of the systems compared."""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.rounds.measuring import ROOT, Measurement, Process, Processes, Round
from benchmarks.rounds.workload import Workload
from fedscaffold import TLS, Coordinator, Job, RoundSummary
from fedscaffold_service.security.directory import CredentialsDirectory
from fedscaffold_service.security.provisioning import provision

_SITES_PER_LIGHT_PROCESS = 500


@dataclass(frozen=True)
class _Service:
    """With one job, which waits for its sites."""

    workload: Workload
    processes: Processes
    server: Process
    job: Job
    links: list[str]
    credentials: CredentialsDirectory

    def start_site(self, module: str, number: int, *arguments: object) -> Process:
        given = self.links[number], self.workload.to_argument(), number, *arguments
        return self.processes.start(f"benchmarks.rounds.{module}", *given)

    def access_for(self, site: int) -> list[Path]:
        if not self.workload.tls:
            return []
        token = self.credentials.path / f"{site}.token"
        token.write_text(self.job.issue_token(str(site)))
        return [self.credentials.ca, token]

    def measure(self) -> Measurement:
        rounds = (_round(summary, self.workload) for summary in self.job.watch() if summary.number)
        return self.server.measure(rounds, self.workload)


def _on_disk() -> tempfile.TemporaryDirectory[str]:
    """Beside the checkout, since the temporary directory may be memory, where a sync is free."""
    return tempfile.TemporaryDirectory(".bench", dir=ROOT)


@contextmanager
def _service(workload: Workload) -> Iterator[_Service]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(_on_disk()))
        stack.enter_context(
            patch.dict(os.environ, XDG_STATE_HOME=str(directory))
        )  # for sites' keys
        processes = stack.enter_context(Processes())
        credentials = CredentialsDirectory(directory / "credentials")
        flags, access = ["--listen", "127.0.0.1:0", "--state-dir", directory / "state"], {}
        if workload.tls:
            provision(credentials, [])
            flags += ["--credentials", credentials.path]
            access = {"tls": TLS(ca=credentials.ca), "token": credentials.admin_token}
        server = processes.start("fedscaffold_service", "serve", *flags)
        address = server.address()
        job = _create_job(stack.enter_context(Coordinator(address, **access)), workload)
        links = processes.links(address, workload)
        yield _Service(workload, processes, server, job, links, credentials)


def _with_sdk_sites(workload: Workload) -> Measurement:
    with _service(workload) as service:
        site, *_ = [
            service.start_site("sdk_site", number, *service.access_for(number))
            for number in range(workload.sites)
        ]
        measured = service.measure()
        growth = site.peak_bytes() - int(site.words("resident")[0])
        return replace(measured, site_growth_bytes=growth)


def _with_light_sites(workload: Workload) -> Measurement:
    """They hold no model, so that many of them fit beside the server."""
    with _service(workload) as service:
        for first in range(0, workload.sites, _SITES_PER_LIGHT_PROCESS):
            last = min(first + _SITES_PER_LIGHT_PROCESS, workload.sites)
            service.start_site("masking_sites" if workload.masked else "light_sites", first, last)
        return service.measure()


def _with_a_timed_site(workload: Workload) -> Measurement:
    with _service(workload) as service:
        site = service.start_site("timed_site", 0)
        measured = service.measure()
        seconds = [map(float, site.words("seconds")) for _ in range(workload.all_rounds)]
    down, up = map(statistics.median, zip(*seconds[workload.warm_up :], strict=True))
    megabits = 8 * workload.model_bytes / 1e6
    return replace(measured, megabits_down=megabits / down, megabits_up=megabits / up)


def _create_job(coordinator: Coordinator, workload: Workload) -> Job:
    members = workload.members or workload.sites
    return coordinator.create_job(
        "bench",
        workload.model(),
        min_clients=members,
        quorum=workload.sites if workload.members else None,
        fraction=workload.sites / members,
        # Sampled members all get a variate first, as they would in a long job.
        warm_start=workload.members is not None,
        presence_timeout=3600,
        **workload.job_options(),
    )


def _round(summary: RoundSummary, workload: Workload) -> Round:
    if len(summary.counted) != workload.sites:
        raise RuntimeError(f"round {summary.number} counted {len(summary.counted)} sites")
    down, up = summary.bytes_down // workload.sites, summary.bytes_up // workload.sites
    return Round(summary.closed_at, down, up)


def _peer(
    module: str, workload: Workload, *for_server: str, python: str = sys.executable
) -> Measurement:
    with Processes() as processes:
        given = workload.to_argument()
        server = processes.start(module, "server", given, *for_server, python=python)
        for address in processes.links(server.address(), workload):
            processes.start(module, address, given, python=python)
        return server.measure(iter(server.printed_round, None), workload)


def _syncing_floor(workload: Workload) -> Measurement:
    with _on_disk() as directory:
        return _peer("benchmarks.rounds.floor", workload, directory)


OURS, LIGHT, TIMED = "fedscaffold", "fedscaffold, light sites", "fedscaffold, a timed site"
FLOOR, SYNCING_FLOOR = "bare gRPC", "bare gRPC, writing and syncing"
FLOWER, FL4HEALTH = "Flower FedAvg", "FL4Health Scaffold"
SYSTEMS: dict[str, Callable[[Workload], Measurement]] = {
    OURS: _with_sdk_sites,
    LIGHT: _with_light_sites,
    TIMED: _with_a_timed_site,
    FLOOR: partial(_peer, "benchmarks.rounds.floor"),
    SYNCING_FLOOR: _syncing_floor,
    FLOWER: partial(_peer, "benchmarks.rounds.flower_fedavg"),
    FL4HEALTH: partial(
        _peer, "benchmarks.rounds.fl4health_scaffold", python=f"{ROOT}/.venv-interop/bin/python"
    ),
}

"""Runs one workload on each of the systems compared."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.rounds.measuring import ROOT, Measurement, Processes, Round
from benchmarks.rounds.workload import Workload
from fedscaffold import Coordinator, Job, RoundSummary

_SITES_PER_LIGHT_PROCESS = 500


def fedscaffold(workload: Workload, *, light: bool = False) -> Measurement:
    """`light` sites hold no model, so that many of them fit beside the server."""
    # Beside the checkout, since the temporary directory may be memory, where a sync costs nothing.
    with ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory(".bench", dir=ROOT))
        processes = stack.enter_context(Processes())
        server = processes.start(
            "fedscaffold_service", "serve", "--listen", "127.0.0.1:0", "--state-dir", state
        )
        address = server.address()
        job = _create_job(stack.enter_context(Coordinator(address)), workload)
        arguments = (processes.link(address, workload), workload.to_argument())
        rounds = (_round(summary, workload) for summary in job.watch() if summary.number)
        if light:
            for first in range(0, workload.sites, _SITES_PER_LIGHT_PROCESS):
                last = min(first + _SITES_PER_LIGHT_PROCESS, workload.sites)
                processes.start("benchmarks.rounds.light_sites", *arguments, first, last)
            return server.measure(rounds, workload)
        site, *_ = [
            processes.start("benchmarks.rounds.sdk_site", *arguments, number)
            for number in range(workload.sites)
        ]
        measured = server.measure(rounds, workload)
        growth = site.peak_bytes() - int(site.words("resident")[0])
        return replace(measured, site_growth_bytes=growth)


def _create_job(coordinator: Coordinator, workload: Workload) -> Job:
    members = workload.members or workload.sites
    return coordinator.create_job(
        "bench",
        workload.model(),
        min_clients=members,
        quorum=workload.sites,
        fraction=workload.sites / members,
        # Sampled members all get a variate first, as they would in a long job.
        warm_start=workload.members is not None,
        presence_timeout=3600,
    )


def _round(summary: RoundSummary, workload: Workload) -> Round:
    if len(summary.counted) != workload.sites:
        raise RuntimeError(f"round {summary.number} counted {len(summary.counted)} sites")
    down, up = summary.bytes_down // workload.sites, summary.bytes_up // workload.sites
    return Round(summary.closed_at, down, up)


def _peer(module: str, workload: Workload, *, python: str = sys.executable) -> Measurement:
    with Processes() as processes:
        server = processes.start(module, "server", workload.to_argument(), python=python)
        address = processes.link(server.address(), workload)
        for _ in range(workload.sites):
            processes.start(module, address, workload.to_argument(), python=python)
        return server.measure(iter(server.printed_round, None), workload)


OURS, LIGHT = "fedscaffold", "fedscaffold, light sites"
FLOOR, FLOWER, FL4HEALTH = "bare gRPC", "Flower FedAvg", "FL4Health Scaffold"
SYSTEMS: dict[str, Callable[[Workload], Measurement]] = {
    OURS: fedscaffold,
    LIGHT: partial(fedscaffold, light=True),
    FLOOR: partial(_peer, "benchmarks.rounds.floor"),
    FLOWER: partial(_peer, "benchmarks.rounds.flower_fedavg"),
    FL4HEALTH: partial(
        _peer, "benchmarks.rounds.fl4health_scaffold", python=f"{ROOT}/.venv-interop/bin/python"
    ),
}

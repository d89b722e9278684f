"""Prometheus metrics. No label holds a member's name or anything else that a site chooses."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedscaffold._contract.address import Address
from fedscaffold.errors import FedScaffoldError, JobNotFound, ServiceUnavailable
from fedscaffold_service.jobs import reading
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.rules.records import Phase

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 35, 120, 600)
_SCRAPE_SECONDS = 8.0


class Metrics:
    """One service's metrics, in a registry of their own, since services can share a process."""

    def __init__(self, jobs: Registry) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(_JobsCollector(jobs, asyncio.get_running_loop()))

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"fedscaffold_{name}", text, labels, registry=registry)

        self._calls = counter("calls", "Calls that have ended.", "method", "code")
        self._received = counter("received_bytes", "Bytes of tensors received.")
        self._sent = counter("sent_bytes", "Bytes of replies sent.")
        # A series that is born at 1 shows no increase, so those that alerts watch start at 0.
        self._refusals = counter("refusals", "Calls refused for their credentials.")
        self.updates = counter("updates", "Updates that got a receipt.", "receipt")
        for receipt in ("accepted", "duplicate", "stale"):
            self.updates.labels(receipt)
        self._seconds = prometheus.Histogram(
            "fedscaffold_call_seconds",
            "The length of calls, waiting included.",
            ["method"],
            buckets=_SECONDS,
            registry=registry,
        )

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"fedscaffold_{name}", text, registry=self._registry).set_function(read)

    def count_call(self, method: str, code: str, seconds: float, received: int, sent: int) -> None:
        self._calls.labels(method, code).inc()
        self._seconds.labels(method).observe(seconds)
        self._refusals.inc(code in ("UNAUTHENTICATED", "PERMISSION_DENIED"))
        self._received.inc(received)
        self._sent.inc(sent)

    @contextmanager
    def served_at(self, listen: Address) -> Iterator[Address]:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        try:
            server, _ = prometheus.start_http_server(listen.port, listen.host, self._registry)
        except OSError as error:
            raise ServiceUnavailable(
                f"cannot serve metrics on {listen}: {error.strerror}"
            ) from None
        with server:
            try:
                yield Address(listen.host, server.server_port)
            finally:
                server.shutdown()


class _JobsCollector(Collector):
    """Reads the jobs at each scrape, so a restart or a deletion leaves no stale series."""

    def __init__(self, jobs: Registry, loop: asyncio.AbstractEventLoop) -> None:
        self._jobs, self._loop = jobs, loop

    def collect(self) -> Iterator[GaugeMetricFamily]:
        reading_all = asyncio.run_coroutine_threadsafe(self._statuses(), self._loop)
        try:
            statuses, readable = reading_all.result(_SCRAPE_SECONDS), True
        except (FedScaffoldError, TimeoutError):
            reading_all.cancel()
            statuses, readable = [], False
        yield GaugeMetricFamily("fedscaffold_store_up", "Whether the jobs can be read.", readable)

        def family(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            # Prometheus keeps the label "job" for itself.
            return GaugeMetricFamily(f"fedscaffold_{name}", text, labels=["job_name", *labels])

        states = family("job_state", "1 for the state that the job is in.", "state")
        models = family("job_model", "The latest model's number: the rounds finished.")
        members = family("job_members", "Enrolled members.", "presence")
        invited = family("round_invited", "Members invited to the open round.")
        submitted = family("round_submitted", "Updates in the open round.")
        opened = family("round_opened_timestamp_seconds", "When the open round opened.")
        for status in statuses:
            record, job = status.record, [status.record.name]
            for phase in get_args(Phase):
                states.add_metric([*job, phase], record.phase == phase)
            models.add_metric(job, record.model)
            members.add_metric([*job, "present"], status.present)
            members.add_metric([*job, "absent"], status.absent)
            if record.round is not None:
                invited.add_metric(job, status.seats)
                submitted.add_metric(job, status.submitted)
                opened.add_metric(job, record.round.opened_at)
        yield from (states, models, members, invited, submitted, opened)

    async def _statuses(self) -> list[reading.Status]:
        statuses = []
        for job in await self._jobs.all():
            with suppress(JobNotFound):
                statuses.append(await reading.status(job))
        return statuses

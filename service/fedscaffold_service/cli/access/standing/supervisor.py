"""Keeps a site's programs in step with the jobs that need it.

The service says which those are, so a site that restarts needs no memory of its own.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from fedscaffold import Policy
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.files import make_directory
from fedscaffold._contract.invitation import Assigned, Invitation
from fedscaffold._tooling import Connection
from fedscaffold.errors import FedScaffoldError, JobNotFound, PermissionDenied, Unauthenticated
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.cli.access.standing import programs
from fedscaffold_service.cli.access.standing.job_queue import JobQueue, SiteJob

T = TypeVar("T")

_CALL_SECONDS = 30.0

_log = logging.getLogger("fedscaffold.site")


class Supervisor:
    """One site's programs. It follows changes to the files of the invitation and the policy."""

    def __init__(
        self, invitation: Path, policy: Path | None, command: Sequence[str], queue: JobQueue
    ) -> None:
        self._invitation, self._connection = _connect(invitation)
        self._invitation_file = invitation.expanduser().absolute()
        self._policy_file = policy and policy.expanduser().absolute()
        self._policy = Policy.from_file(self._policy_file) if self._policy_file else Policy()
        self._command, self._queue = command, queue
        self._running: dict[str, tuple[str, programs.Process]] = {}
        self._failures: dict[str, str] = {}
        """By instance, how each program ended. It is a failure if the job still needs it."""
        self._refused: set[str] = set()
        self._news = ""

    @property
    def commands(self) -> dict[str, Sequence[str]]:
        """By a job's `program`, which is empty if it names none."""
        return ({"": self._command} if self._command else {}) | dict(self._policy.programs)

    def reap(self) -> bool:
        """Notes the programs that have ended, and says whether there were any."""
        ended = [i for i, (_, process) in self._running.items() if process.poll() is not None]
        for instance in ended:
            name, process = self._running.pop(instance)
            programs.stop([process])
            self._failures[instance] = "command" if process.returncode else "ended"
            _log.info("job %r: its program ended with status %d", name, process.returncode)
        return bool(ended)

    def step(self, folder: programs.SiteFolder) -> None:
        """Asks the service once. Whatever is wrong, the programs that it still admits run on."""
        try:
            jobs = self._list_jobs()
            self._stop(set(self._running) - {job.instance for job in jobs}, "it is gone")
            self._read_policy()
            self._run([job for job in jobs if job.needed], folder)
            self._tell(logging.INFO, f"site {self._invitation.name!r} is ready for jobs")
        except (FedScaffoldError, TimeoutError) as error:
            self._tell(logging.WARNING, f"{error}; trying again")

    def close(self) -> None:
        self._stop(set(self._running), "the site is stopping")
        self._connection.close()

    def _list_jobs(self) -> list[SiteJob]:
        with suppress(FedScaffoldError):  # it may be half written
            if Invitation.read(self._invitation_file) != self._invitation:
                old = self._connection
                self._invitation, self._connection = _connect(self._invitation_file)
                old.close()
                self._queue.forget_failures()
        job, name = self._invitation.job, self._invitation.name
        request = pb.ListSiteJobsRequest(job=pb.JobRef(name=job), member=name)
        try:
            self._connection.check_protocol(job, name, deadline=time.monotonic() + _CALL_SECONDS)
            return self._call(lambda: list(self._connection.aggregation.ListSiteJobs(request)))
        except (Unauthenticated, PermissionDenied, JobNotFound):
            self._stop(set(self._running), "the service no longer admits this site")
            raise

    def _read_policy(self) -> None:
        if self._policy_file and (policy := Policy.from_file(self._policy_file)) != self._policy:
            self._policy = policy
            self._stop(set(self._running), "the policy has changed")
            self._queue.forget_failures()

    def _run(self, needed: list[SiteJob], folder: programs.SiteFolder) -> None:
        commands = self.commands
        for job in needed:
            if job.program not in commands and job.instance not in self._refused:
                program = f"program {quoted(job.program)}" if job.program else "default command"
                _log.warning("job %r is refused: this site has no %s", job.name, program)
                self._report(job, failure="program")
                self._refused.add(job.instance)
            elif failure := self._failures.get(job.instance):
                self._report(job, failure=failure)
                del self._failures[job.instance]
                job.stopped, seconds = True, self._queue.note_failure(job, time.monotonic())
                _log.warning("job %r still needs this site; next try in %g s", job.name, seconds)
        self._failures.clear()
        runnable = [job for job in needed if job.program in commands]
        self._refused -= {job.instance for job in runnable}
        chosen = self._queue.choose(runnable, self._running.keys(), time.monotonic())
        self._stop(self._running.keys() - chosen, "it waits for other sites, and the next need not")
        for job in runnable:
            if job.instance not in chosen and not (job.stopped or job.queued):
                self._report(job, queued=True)
            elif job.instance in chosen and job.instance not in self._running:
                self._start(job, commands[job.program], folder)

    def _start(self, job: SiteJob, command: Sequence[str], site: programs.SiteFolder) -> None:
        folder = site.of_job(job.name, job.instance, self._invitation.name)
        assigned = Assigned(
            invitation=str(self._invitation_file),
            job=job.name,
            job_instance=job.instance,
            policy=str(self._policy_file or ""),
            site_state=str(folder / "state"),
            site_key=str(site.path / "signing.key"),
        )
        try:
            make_directory(folder / "state", 0o700)
            process = programs.start(command, folder, assigned.variables())
        except (OSError, ValueError) as error:
            _log.error("job %r: cannot start its program: %s", job.name, error)
            self._failures[job.instance] = "command"
        else:
            self._running[job.instance] = job.name, process
            _log.info("job %r: started process %d, see %s", job.name, process.pid, folder / "log")

    def _stop(self, instances: set[str], why: str) -> None:
        stopping = [self._running.pop(instance) for instance in instances]
        for name, _ in stopping:
            _log.info("job %r: stopping its program, since %s", name, why)
        programs.stop([process for _, process in stopping])

    def _report(self, job: SiteJob, **what: Any) -> None:
        reference = pb.JobRef(name=job.name, instance=job.instance)
        request = pb.ReportFailureRequest(job=reference, member=self._invitation.name, **what)
        with suppress(JobNotFound, PermissionDenied):  # the next list will lack it
            self._call(lambda: self._connection.aggregation.ReportFailure(request))

    def _call(self, attempt: Callable[[], T]) -> T:
        return self._connection.call(attempt, deadline=time.monotonic() + _CALL_SECONDS)

    def _tell(self, level: int, news: str) -> None:
        if news != self._news:
            _log.log(level, "%s", news)
            self._news = news


def _connect(path: Path) -> tuple[Invitation, Connection]:
    invitation = Invitation.read(path)
    return invitation, Connection(invitation.address, 0, token=invitation.token, tls=invitation.tls)

"""A site's membership of one job."""

import json
import logging
import math
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fedscaffold._contract.checks import (
    MAX_EXAMPLES,
    checked_name,
    checked_timeout,
    config_to_json,
    optional_examples,
    printable,
    quoted,
    real_number,
    whole_number,
)
from fedscaffold._contract.compression import Compression, checked_compression
from fedscaffold._contract.credentials import NO_JOB, TLS, Token
from fedscaffold._contract.invitation import Assigned, Invitation
from fedscaffold._contract.manifest import Manifest, Tensors
from fedscaffold._contract.records import (
    Evaluation,
    Finding,
    ModelChoice,
    PrivacySpent,
    Receipt,
    Totals,
    check_findings,
)
from fedscaffold._contract.sums import (
    Shapes,
    check_same_shapes,
    checked_sums,
    shapes_from_proto,
    shapes_of,
)
from fedscaffold._site.aggregation.interface import Enrollment
from fedscaffold._site.assignment import owner_of
from fedscaffold._site.calls import FetchedWork, SiteCalls
from fedscaffold._site.evaluator import Evaluate, Evaluator
from fedscaffold._site.heartbeat import Heartbeat
from fedscaffold._site.outlet import Outlet
from fedscaffold._site.policy import Policy
from fedscaffold._site.round import Round, drop_correction
from fedscaffold._transport.channel import answered_by_service
from fedscaffold._transport.connection import connect
from fedscaffold._transport.streams import fetch_totals
from fedscaffold.errors import (
    FedScaffoldError,
    InvalidRequest,
    JobNotFound,
    MemberDisplaced,
    PolicyRefusal,
    ServiceUnavailable,
    WrongState,
)
from fedscaffold.v1 import aggregation_pb2 as pb

# A site that is crashing should not hang on a service that is down too.
_LAST_REPORT_SECONDS = 3.0

_log = logging.getLogger("fedscaffold")


class Client:
    """A site's membership of a job. It enrolls the site, and keeps it present until closed.

    It displaces an older `Client` of the same name, whose calls then raise MemberDisplaced.

    Args:
        address: The service's HOST:PORT, or its replicas' as a list or separated by commas.
        token: This member's token, or the `Path` of a file that holds it.
        tls: True to trust the system's roots, or a `TLS`.
        examples: The rows of the site's data, which are its weight in the job.
        evaluates_only: The site has test rows only; see `evaluate_only`.
        policy: What the site refuses to let out. By default, `Policy()`.
        state_dir: The site's folder, for its key and variates in a masked job. By default, one for
            its name in the platform's usual place.
        frozen: Tensors that the site already has and will not change. Those that equal the job's
            frozen ones are not downloaded.
        compression: Rounds each upload's change in weights to 16 or 8 bits, for a slow link.
        retry_timeout: Seconds for which a call rides out an unreachable service; None for ever.

    Attributes:
        job: The job's name.
        state_dir: The one given. Under `fedscaffold site run`, the folder for this job.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        job: str,
        name: str,
        token: Token | None = None,
        tls: TLS | bool | None = None,
        examples: int | None = None,
        evaluates_only: bool = False,
        policy: Policy | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        frozen: Mapping[str, ArrayLike] | None = None,
        compression: Compression | None = None,
        retry_timeout: float | None = 600.0,
    ) -> None:
        self.job = checked_name(job, "job")
        self.name = checked_name(name, "member")
        compression = checked_compression(compression)
        if not isinstance(policy, Policy | None):
            raise InvalidRequest(
                f"policy must be a Policy, such as Policy.from_file(path), not {quoted(policy)}"
            )
        self.policy = policy or Policy()
        self.state_dir = None if state_dir is None else Path(state_dir).expanduser()
        self._enrollment = request = pb.EnrollRequest(
            job=pb.JobRef(name=self.job, process=uuid.uuid4().hex),
            member=self.name,
            examples=optional_examples(examples, 1),
            min_sites=self.policy.min_sites,
            evaluates_only=bool(evaluates_only),
            can_mask=True,
        )
        connection = connect(address, retry_timeout, token=token, tls=tls)
        try:
            connection.check_protocol(self.job, self.name)
            reply = connection.call(lambda: connection.aggregation.Enroll(request))
            reference = pb.JobRef(
                name=self.job, instance=reply.instance, process=request.job.process
            )
            manifest = Manifest.from_proto(reply.manifest)
            owner = owner_of(self.name, self.job, reply.instance)
            enrollment = Enrollment(request, reply, self.policy, self.state_dir, owner)
            self._calls = SiteCalls(
                connection, reference, manifest, compression=compression, enrollment=enrollment
            )
            self._calls.hold_frozen({} if frozen is None else frozen)
        except BaseException:
            connection.close()
            raise
        self._config: dict[str, Any] = json.loads(reply.config_json or "{}")
        spent = PrivacySpent(epsilon=reply.privacy.epsilon, delta=reply.privacy.delta)
        self._outlet = Outlet(
            self._calls,
            self.name,
            self.policy,
            reply.min_sum_sites,
            request.examples or None,
            spent if reply.HasField("privacy") else None,
        )
        needs_masks = self.policy.secure_aggregation or self.policy.peers is not None
        if needs_masks and not reply.secure_aggregation:
            with closing(connection):
                rule = "secure_aggregation" if self.policy.secure_aggregation else "peers"
                self._outlet.refuse(rule, "the job has no masks")
        if reply.notice:
            _log.warning("job %r cannot start yet: %s", self.job, printable(reply.notice))
        self._sum_shapes, self._rows_digest = shapes_from_proto(reply.sums), reply.rows_digest
        self._unanswered: pb.RoundHeader | None = None
        self._evaluated: tuple[int, bool] | None = None
        self._evaluator = Evaluator(
            owner=owner, local=manifest.local, on_torch_load=self._outlet.budget.note_torch
        )
        self._has_left = False
        self._heartbeat = Heartbeat(
            partial(self._calls.heartbeat, self.name), reply.heartbeat_seconds
        )
        # Every round would otherwise wait for a client that a notebook has dropped.
        weakref.finalize(self, self._heartbeat.stop)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Joins with an invitation. `options` add to it or override.

        One from `fedscaffold site invite` serves many jobs, so it needs `job`.
        """
        invitation = Invitation.read(path)
        if invitation.job == NO_JOB and "job" not in options:
            raise InvalidRequest(
                f"this is the invitation of site {invitation.name!r} for all its jobs; "
                "choose one with job="
            )
        return cls(**vars(invitation) | options)

    @classmethod
    def from_environment(cls, **options: Any) -> Self:
        """Joins the job for which `fedscaffold site run` has started this program.

        It has the site's policy, and waits out any outage. `options` add to that.
        """
        job = Assigned.read(os.environ)
        if job.policy and "policy" in options:
            raise InvalidRequest(f"the site's policy is {job.policy}, so its program can give none")
        policy = Policy.from_file(job.policy) if job.policy else None
        given = {
            "job": job.job,
            "policy": policy,
            "state_dir": job.site_state,
            "retry_timeout": None,
        }
        client = cls.from_file(job.invitation, **given | options)
        if parts_of(client).calls.job.instance != job.job_instance:
            client.close()
            raise JobNotFound(f"job {job.job!r} was deleted, and another has its name")
        return client

    @property
    def config(self) -> dict[str, Any]:
        """The job's, as it was when the site enrolled."""
        self._calls.aggregation.note_config_read()
        return self._config

    def rounds(self, *, evaluate: Evaluate | None = None) -> Iterator[Round]:
        """Each round that this site has a seat in, until the job finishes or the site leaves.

        `evaluate` gets each model before the site trains from it, and the final one, with the
        job's average just before that. It must not change the weights, and may return None to
        skip a model.

        Raises:
            JobFailed: The job has stopped short of its last round.
        """
        last: weakref.ref[Round] | None = None

        # The loop's variable holds a round through the next download.
        def free_last_round() -> None:
            if last is not None and (round := last()) is not None:
                drop_correction(round)

        def next_round() -> Round | None:
            nonlocal last
            round = self._next_round(evaluate, math.inf, free_last_round)
            last = None if round is None else weakref.ref(round)
            return round

        return iter(next_round, None)

    def fetch_round(self, timeout: float | None = None) -> Round | None:
        """The next round, or None when the job is over. Raises TimeoutError after `timeout`."""
        return self._next_round(None, time.monotonic() + checked_timeout(timeout))

    def weights(self, model: ModelChoice = None) -> Tensors:
        """The latest model, a kept one by number, `"best"` or `"average"`.

        The latest and the average have the normalisation statistics that this `Client` trained,
        if they scored better than the job's or, with no scores, if the site's inputs look shifted.
        """
        fetched, manifest = self._calls.fetch_model(self.name, model), self._calls.manifest
        own = {spec.name: np.require(fetched[spec.name], None, "W") for spec in manifest.tensors}
        weights = manifest.with_aliases(own)
        if model in (None, "average"):
            return self._evaluator.statistics.for_site(weights, average=model == "average")
        return weights

    def submit_sums(
        self, sums: Mapping[str, ArrayLike], *, examples: int, rows_digest: str = ""
    ) -> Receipt:
        """Gives the arrays that the job's `sums` option names, each a sum over this site's rows.

        The first that a member gives stand. Once the totals are fixed, a newcomer's are "stale".

        Args:
            examples: The number of those rows, which are the site's weight if it has none yet.
            rows_digest: A hash of them. If the sums that stand had another, it raises WrongState.
        """
        if self._rows_digest not in ("", rows_digest):
            raise WrongState(
                f"this site gave job {self.job!r} its sums over other rows than it has now; go on "
                "with those rows, unchanged by any random transform, or have a new job created"
            )
        if not self._sum_shapes:
            raise WrongState(f"job {self.job!r} takes no sums; it was created without `sums`")
        arrays = checked_sums(sums)
        check_same_shapes(shapes_of(arrays), self._sum_shapes, "the job's")
        rows = whole_number(examples, "examples", 1, MAX_EXAMPLES)
        self._outlet.check_sums()
        self._outlet.rows = self._outlet.rows or rows
        receipt = self._calls.submit_sums(self.name, arrays, rows, rows_digest)
        if receipt.status != "stale":
            self._rows_digest = rows_digest
        return receipt

    def totals(self, *, timeout: float | None = None) -> Totals:
        """Waits until the totals of the sites' sums are fixed. Raises TimeoutError."""
        with self._calls.aggregation.raising_failures():
            totals = fetch_totals(self._calls.connection, self._calls.job, self.name, timeout)
        self._calls.aggregation.note_totals(totals)
        return totals

    def evaluate_only(self) -> None:
        """Says that this site has test rows only, before it has given any sums or update.

        It gets no weight and no round. `rounds` scores the final model, and the job waits for that.
        """
        connection, request = self._calls.connection, self._enrollment
        request.job.instance, request.evaluates_only = self._calls.job.instance, True
        connection.call(lambda: connection.aggregation.Enroll(request))

    def report_failure(self, failure: Literal["command", "data"] = "command") -> None:
        """Shows the coordinator that this program has failed, or cannot read its data."""
        if failure not in ("command", "data"):
            raise InvalidRequest("a failure is 'command' or 'data', since no text leaves a site")
        self._calls.report_stop(self.name, failure)

    def report_findings(
        self, findings: Mapping[str, Finding], *, summary: Mapping[str, Any] | None = None
    ) -> None:
        """Shows the coordinator which columns differ here, in place of any earlier report.

        Args:
            findings: "empty", "constant", "another scale" or "coded otherwise", for columns that
                the job's `config` names.
            summary: JSON values for `Job.site_summaries`. It must show no small group of patients.
        """
        check_findings(findings, self._config)
        self._outlet.send_findings(findings, "" if summary is None else config_to_json(summary))

    def leave(self) -> None:
        """Takes this site's variate out of the job, with its update in the open round.

        A new `Client` rejoins. A site that only pauses should close instead, and keep its variate.
        """
        self._outlet.send_deferred()
        self._has_left = True
        self._unanswered = None
        self._heartbeat.stop()
        self._calls.leave(self.name)
        self._calls.aggregation.forget()

    def close(self) -> None:
        """In a masked job it first waits for the sums that it is in, for up to `retry_timeout`."""
        try:
            # A round that it leaves unanswered holds up those sums.
            seconds = 0 if self._unanswered else self._calls.connection.retry_timeout
            self._calls.aggregation.wait(seconds)
        except (FedScaffoldError, TimeoutError) as error:
            _log.warning("this site's last update or sums may not count: %s", error)
        finally:
            self._close_at_once()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self._outlet.send_deferred()
            elif not isinstance(error, MemberDisplaced):
                deadline = time.monotonic() + _LAST_REPORT_SECONDS
                if self._unanswered is None and _is_own_failure(error):
                    self._calls.report_stop(self.name, "command", deadline=deadline)
                self._fail_unanswered(_reason_for(error), deadline)
        except (FedScaffoldError, TimeoutError) as unreported:
            _log.warning("could not report this site's failure: %s", unreported)
        finally:
            (self.close if error is None else self._close_at_once)()

    def __repr__(self) -> str:
        return f"<Client {self.name!r} of job {self.job!r} at {self._calls.connection.address}>"

    def _close_at_once(self) -> None:
        self._heartbeat.stop()
        self._calls.close()

    def _next_round(
        self,
        evaluate: Evaluate | None,
        deadline: float,
        free_last_round: Callable[[], None] | None = None,
    ) -> Round | None:
        self._outlet.send_deferred()
        self._fail_unanswered("the site moved on without submitting", deadline)
        evaluates = evaluates_average = evaluate is not None
        while not self._has_left:
            work = self._calls.fetch(
                self.name,
                evaluates=evaluates,
                evaluates_average=evaluates_average,
                deadline=deadline,
                free_last_round=free_last_round,
            )
            self._evaluator = replace(self._evaluator, counted_rounds=work.header.counted_rounds)
            self._heartbeat.shorten_pause(work.header.heartbeat_seconds)
            # A job that is given more rounds must not wait for a site whose loop has ended.
            self._heartbeat.is_paused = work.header.task == pb.TASK_DONE
            if work.header.task == pb.TASK_DONE:
                if self._calls.aggregation.wait(deadline - time.monotonic()) and evaluate:
                    # A masked sum that was given up needs the final evaluation again.
                    evaluates = evaluates_average = True
                    self._evaluated, self._heartbeat.is_paused = None, False
                    continue
                has_part = work.header.counted_rounds or self._enrollment.evaluates_only
                if work.header.model and not has_part:
                    _log.warning("job %r has finished without any update from this site", self.job)
                self._calls.aggregation.forget()
                break
            if work.header.task == pb.TASK_TRAIN:
                self._unanswered = work.header
                self._outlet.check_round(work.header.least_updates)
                self._evaluate(evaluate, work)
                answered = partial(self._mark_answered, work.header)
                statistics = self._evaluator.statistics
                return Round(self._calls, work, statistics, self._outlet, answered, self.leave)
            if work.header.task == pb.TASK_EVALUATE:
                self._evaluate(evaluate, work)
                evaluates, evaluates_average = work.header.average, False
            elif time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.job!r} has no round for {self.name!r} yet")
        return None

    def _evaluate(self, evaluate: Evaluate | None, work: FetchedWork) -> None:
        model, average = work.header.model, work.header.average
        if evaluate is not None and (model, average) != self._evaluated:
            evaluator, is_last = self._evaluator, work.header.task == pb.TASK_EVALUATE
            try:
                result = evaluator.run(evaluate, work.weights, average=average, is_last=is_last)
            except StopIteration as error:  # it would end the loop as if the job had finished
                raise RuntimeError("evaluate raised StopIteration") from error
            if result is not None and _is_defined(result, model):
                self._outlet.send_evaluation(result, model, average, can_wait=not is_last)
            self._evaluated = model, average

    def _fail_unanswered(self, reason: str, deadline: float) -> None:
        if (header := self._unanswered) is not None:
            self._calls.report_failure(header.ticket, reason, deadline=deadline)
            self._mark_answered(header)

    def _mark_answered(self, header: pb.RoundHeader) -> None:
        if self._unanswered is header:
            self._unanswered = None


class ClientParts(NamedTuple):
    """What the SDK's integrations, such as the PyTorch one, use of a `Client`'s inside."""

    calls: SiteCalls
    outlet: Outlet
    evaluator: Evaluator
    sum_shapes: Shapes


def parts_of(client: Client) -> ClientParts:
    return ClientParts(client._calls, client._outlet, client._evaluator, client._sum_shapes)  # noqa: SLF001


def _is_defined(result: Evaluation, model: int) -> bool:
    """Whether it has a loss. A site with no test data, or a diverged model, must still train."""
    if not isinstance(result, Evaluation):
        raise InvalidRequest(f"evaluate must return an Evaluation or None, not {quoted(result)}")
    if result.examples == 0:
        why = "it has no examples"
    elif not math.isfinite(loss := real_number(result.loss, "the evaluation's loss")):
        why = f"its loss is {loss}"
    else:
        return True
    _log.warning("the evaluation of model %d is left out, since %s", model, why)
    return False


def _is_own_failure(error: BaseException) -> bool:
    """Whether it is news to the service, as an interruption or the service's own answer is not."""
    is_known = isinstance(error, PolicyRefusal | ServiceUnavailable) or (
        isinstance(error, FedScaffoldError) and error in answered_by_service
    )
    return isinstance(error, Exception) and not is_known


def _reason_for(error: BaseException) -> str:
    """The failure as the service may hear of it.

    Only the service's own words go back to it: any others may quote a patient's record.
    """
    name = type(error).__name__
    is_the_services = isinstance(error, FedScaffoldError) and error in answered_by_service
    return f"{name}: {error}" if is_the_services else name

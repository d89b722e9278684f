"""Drives a real service at random, and compares it with the reference after every step."""

import sys
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from fedscaffold import Coordinator, errors
from fedscaffold.v1 import aggregation_pb2, coordinator_pb2
from fedscaffold.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.support.clock import FakeClock
from tests.support.puppet import CALL_SECONDS, Puppet, open_channel, refused
from tests.system.faults.observer import Observer, assert_close
from tests.system.faults.reference import Reference

NAMES = "abcd"
PRESENCE_TIMEOUT = 60


@dataclass(frozen=True)
class Sent:
    """What a site puts in an update."""

    step: np.ndarray
    counter: int
    form: str
    value: float | np.ndarray
    examples: int | None
    untrained: bool = False


names = st.sampled_from(NAMES)
counts = st.sampled_from([None, None, 1, 2, 5, 40])
vectors = st.tuples(st.integers(-9, 9), st.integers(-9, 9)).map(lambda v: np.array(v, float))
forms = st.one_of(
    st.tuples(st.just("lr_sum"), st.sampled_from([0.25, 3.0, 1e4])),
    st.tuples(st.sampled_from(["variate", "variate_delta"]), vectors),
)
updates = st.builds(
    lambda step, counter, form, *rest: Sent(step, counter, *form, *rest),
    vectors,
    st.integers(0, 9),
    forms,
    st.sampled_from([3, None, 7, 0]),
    st.sampled_from([False, False, False, True]),
)
job_options = st.fixed_dictionaries(
    {
        "manual": st.sampled_from([False, False, True]),
        "sites": st.just([]) | st.lists(names, unique=True, max_size=3),
        "weighting": st.sampled_from(["auto", "auto", "uniform", "examples"]),
        "warm_start": st.booleans(),
        "server_learning_rate": st.sampled_from([1.0, 0.5]),
        "accept_failures": st.sampled_from([True, True, False]),
        "retire_after_rounds": st.sampled_from([10, 2, 1]),
        "presence_timeout": st.just(PRESENCE_TIMEOUT),
        "averaging": st.sampled_from([0.25, None]),
        "corrected": st.sampled_from([["w"], None]),
    }
)
smaller_rounds = st.fixed_dictionaries(
    {
        "quorum": st.sampled_from([1, 2, 3, None]),
        "fraction": st.sampled_from([1.0, 0.5]),
        "round_timeout": st.sampled_from([None, 20]),
    }
)
round_sizes = st.just({"quorum": None, "fraction": 1.0, "round_timeout": None}) | smaller_rounds
server_steps = st.sampled_from([{"server_momentum": 0.5}, {"server_optimizer": "adam"}, {}])


def check_against_reference(start_service, seed, *, jobs=6, steps=30):
    """`start_service(clock)` is a context manager that gives an address, always over one store.

    For more coverage use more seeds: past ten jobs, Hypothesis mostly varies those it has run.
    """
    settings = hypothesis.settings(
        max_examples=jobs,
        stateful_step_count=steps,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],  # shrinking would outlast the test's timeout
    )
    machine = hypothesis.seed(seed)(lambda: JobMachine(start_service))
    stateful.run_state_machine_as_test(machine, settings=settings)


class JobMachine(stateful.RuleBasedStateMachine):
    def __init__(self, start_service):
        super().__init__()
        self.start_service, self.clock, self.running = start_service, FakeClock(), ExitStack()
        self.job_name, self.job = uuid.uuid4().hex, None
        self.sites, self.displaced, self.tickets = {}, [], []
        self.changes = []
        """Each call that had a request id, and its answer."""
        self._start()

    @initialize(
        options=job_options,
        size=round_sizes,
        step=server_steps,
        c0=st.none() | vectors,
        first=st.dictionaries(names, st.none() | counts, min_size=2),
        late_update=updates | st.none(),
    )
    def create_job(self, options, size, step, c0, first, late_update):
        x, self.options = np.array([1.0, -2.0]), (options := options | size | step)
        self.job = self.coordinator.create_job(
            self.job_name,
            {"w": x, "counter": np.int64(0)} | ({"twin": x} if options["corrected"] else {}),
            initial_variates=None if c0 is None else {"w": c0},
            max_attempts=2,
            **options,
        )
        self.reference = Reference(x, x * 0 if c0 is None else c0, options)
        self.observer = Observer(self.reference, options, self.clock)
        starts_unweighed = late_update and options["weighting"] == "auto"
        for name, examples in first.items():
            given = None if starts_unweighed else examples
            self.site_enrols(name, given or self._examples_required(name))
        if starts_unweighed:
            self._train_without_weights()
            self.sites_train({max(self.sites): late_update})

    def _train_without_weights(self):
        """The first weight then finds variates in `c`, and an update in the open round."""
        sent = Sent(np.ones(2), 1, "lr_sum", 0.5, examples=None)
        self.all_sites_train({n: replace(sent, value=1 + k) for k, n in enumerate(NAMES)}, {})
        if self.options["manual"]:
            self.coordinator_ends_round(abort=False)
        self.sites_train({min(self.sites): sent})

    @stateful.invariant()
    def agrees_with_reference(self):
        self.observer.compare(self.job, self.status)

    @rule(name=names, examples=counts)
    def site_enrols(self, name, examples):
        """As a new process, which displaces the one before it."""
        if self.reference.standing(name) == "evicted":
            readmit = partial(self._change, "EnrollMember", member=name, examples=examples)
            if not self._succeeds(readmit, self.reference.enrol(name, examples)):
                return
            self._follow()
        site = Puppet(self.channel, self.job_name, name)
        site.addressing["job"].process = uuid.uuid4().hex
        if self.reference.takes_for_mistyped(name):
            self._refused(partial(site.enrol, examples), "MemberNotFound")
            self._change("AddSite", member=name)
            self.reference.invite(name)
            self._follow()
        if self._succeeds(partial(site.enrol, examples), self.reference.enrol(name, examples)):
            self.displaced += [self.sites[name]] if name in self.sites else []
            self.sites[name] = site
            self._heard(name)

    @precondition(lambda self: self.displaced)
    @rule(age=st.integers(0, 2), update=updates)
    def displaced_process_calls(self, age, update):
        site = self.displaced[~(age % len(self.displaced))]
        calls = [site.heartbeat, site.fetch, site.leave]
        for fetched in [each for each in self.tickets if each.ticket.member == site.name][-1:]:
            messages, _ = self._upload(site, fetched, update)
            calls += [partial(site.send, messages), partial(site.fail, fetched.ticket)]
        is_evicted = self.reference.standing(site.name) == "evicted"
        for call in calls:
            self._refused(call, "MemberEvicted" if is_evicted else "MemberDisplaced")
        self._follow()

    @rule(name=names, how=st.sampled_from(["evicted", "retired"]), returns=st.booleans())
    def member_departs(self, name, how, returns):
        if self.reference.standing(name) not in ("enrolled", "invited"):
            return
        if how == "evicted":
            self._change("EvictMember", member=name)
        elif name in self.sites:
            site = self.sites[name]
            request = aggregation_pb2.LeaveRequest(**site.addressing, request_id=uuid.uuid4().hex)
            request.job.process = ""  # so that its repeat is not refused as a displaced one's
            self._remember(lambda: site.stub.Leave(request, timeout=CALL_SECONDS), site=name)
        else:
            return
        self.reference.depart(name, how)
        self._follow()
        if returns:
            self.site_enrols(name, None)

    @precondition(lambda self: self.changes)
    @rule(age=st.integers(0, 5))
    def change_is_repeated(self, age):
        call, answer, site = self.changes[~(age % len(self.changes))]
        if site and self.reference.standing(site) == "evicted":
            return self._refused(call, "MemberEvicted")
        assert call() == answer
        return self._heard(site) if site else self._follow()

    @rule(name=names)
    def site_fetches(self, name):
        self._fetch(name)

    def _fetch(self, name):
        """Returns the ticket, if it got one."""
        if name not in self.sites:
            return None
        if self.reference.standing(name) == "evicted":
            return self._refused(self.sites[name].fetch, "MemberEvicted")
        if self.status.state == "failed":
            self._refused(self.sites[name].fetch, "JobFailed")
            return self._heard(name)
        is_over = self.status.state in ("evaluating", "finished")
        if not is_over and (refusal := self.reference.enrol(name)):
            return self._refused(self.sites[name].fetch, refusal)
        fetched = self.sites[name].fetch()
        assert (fetched.task == "done") == is_over
        self._heard(name)
        if fetched.task != "train":
            return None
        self.tickets.append(fetched)
        if self.reference.receipt(fetched.ticket) == "accepted":
            assert_close(fetched.weights["w"], self.reference.x)
            assert_close(fetched.correction["w"], self.reference.correction(name))
        return fetched.ticket

    @rule(batch=st.dictionaries(names, updates, min_size=2))
    def sites_train(self, batch):
        if self.options["manual"] and self.reference.round is None:
            self.coordinator_opens(set())
        for name, update in batch.items():
            if self._fetch(name):
                self.site_submits(0, update)

    @rule(
        batch=st.fixed_dictionaries(dict.fromkeys(NAMES, updates)),
        restarts=st.dictionaries(names, st.integers(1, 50), max_size=1),
    )
    def all_sites_train(self, batch, restarts):
        """Without it, a job that needs everyone would seldom close a round."""
        for name, member in list(self.reference.members.items()):
            if member.standing != "evicted" and name not in self.sites:
                self.site_enrols(name, self._examples_required(name))
        self.time_passes(1, set(NAMES))
        self.sites_train(batch)
        for name, examples in restarts.items():
            self.site_enrols(name, examples)

    @precondition(lambda self: self.tickets)
    @rule(age=st.integers(0, 5), update=updates)
    def site_submits(self, age, update):
        fetched = self.tickets[~(age % len(self.tickets))]
        site = self.sites[fetched.ticket.member]
        messages, y = self._upload(site, fetched, update)
        if self.reference.standing(site.name) == "evicted":
            self._refused(lambda: site.send(messages), "MemberEvicted")
            return
        expected = self.reference.receipt(fetched.ticket)
        if expected == "accepted" and (refusal := self.reference.accept(site.name, y, update)):
            with refused(refusal, "gave no number of examples"):
                site.send(messages)
        else:
            assert site.send(messages) == expected
        self._heard(site.name)

    @rule(name=names, update=updates, flaw=st.sampled_from(["nan", "unclosed", "short", "forged"]))
    def site_submits_badly(self, name, update, flaw):
        if not (ticket := self._fetch(name)) or self.reference.receipt(ticket) != "accepted":
            return
        (header, *chunks, closing), _ = self._upload(self.sites[name], self.tickets[-1], update)
        if flaw == "nan":
            chunks[0].chunk = np.float64("nan").tobytes()
        elif flaw == "short":
            closing.closing.total_bytes -= len(chunks.pop().chunk)
        elif flaw == "forged":
            header.header.ticket.attempt += 1
        messages = [header, *chunks] if flaw == "unclosed" else [header, *chunks, closing]
        self._refused(lambda: self.sites[name].send(messages), "InvalidUpdate")
        self._follow()

    @rule(name=names)
    def site_fails(self, name):
        if ticket := self._fetch(name):
            self.sites[name].fail(ticket)
            self._follow()

    @rule(seconds=st.sampled_from([1, 25, 45, 80]), beating=st.sets(names))
    def time_passes(self, seconds, beating):
        for _ in range(2):
            self.clock.now += seconds / 2
            self.job.status()  # the timeouts run after this call's answer is made
            self._follow()
            for name in sorted(beating & self.reference.enrolled().keys() & self.sites.keys()):
                self.sites[name].heartbeat()
                self._heard(name)

    @precondition(lambda self: self.options["manual"] and self.reference.round is None)
    @rule(left_out=st.sets(names, max_size=2))
    def coordinator_opens(self, left_out):
        if invited := self.reference.enrolled().keys() - left_out:
            self._change("OpenRound", members=sorted(invited))
            self._follow()

    @precondition(lambda self: self.options["manual"] and self.reference.round)
    @rule(abort=st.sampled_from([False, False, True]))
    def coordinator_ends_round(self, abort):
        if abort:
            self.job.abort_round()
        elif self.reference.round.updates:
            self.job.close_round()
        else:
            with pytest.raises(errors.WrongState, match="no update"):
                self.job.close_round()
        self._follow()

    @precondition(lambda self: self.reference.model)
    @rule(age=st.integers(0, 2))
    def coordinator_rolls_back(self, age):
        kept = self.status.kept_models
        model = kept[~(age % len(kept))]
        self.observer.rolled_back(self.job, model, self._change("RollBackJob", model=model).model)
        self._follow()

    @precondition(lambda self: self.reference.model)
    @rule(age=st.integers(0, 2))
    def coordinator_forks(self, age):
        reference, kept = self.reference, self.status.kept_models
        fork = self.job.fork(f"{self.job_name}-fork", model := kept[~(age % len(kept))])
        weights, status = fork.weights(), fork.status()
        assert_close(weights["w"], reference.models[model][0])
        assert (weights["counter"], status.model) == (reference.models[model][1], 0)
        assert_close(fork.variates()["w"], reference.c0)
        assert {name: member.state for name, member in status.members.items()} == {
            name: "invited" if member.standing == "enrolled" else member.standing
            for name, member in reference.members.items()
        }
        fork.delete()

    @rule()
    def service_restarts(self):
        present = [name for name, member in self.status.members.items() if member.present]
        self.running.close()
        self.clock.now += 10 * PRESENCE_TIMEOUT
        self._start()
        self.job = self.coordinator.job(self.job_name)
        self.observer.heard_at = dict.fromkeys(present, self.clock())
        self._follow()

    def teardown(self):
        with self.running:
            if self.job is not None:
                if sys.exception() is None:
                    self._finishes_with_live_sites()
                self.job.delete()

    def _finishes_with_live_sites(self):
        """As many sites as the job needs carry on, and the others never come back.

        A job that must wait for those names them, and goes on once they are evicted.
        """
        reference = self.reference
        live = NAMES[-max(self.options["quorum"] or 3, 2) :]
        rounds = reference.model + 2
        self._change(
            "ConfigureJob",
            options={"rounds": rounds, "max_attempts": 100},
            fields=["rounds", "max_attempts"],
        )
        self._follow()
        for _ in range(20):
            if self.status.state == "finished":
                break
            for name in live:
                if reference.standing(name) != "enrolled" or name not in self.sites:
                    self.site_enrols(name, self._examples_required(name))
            self.sites_train(dict.fromkeys(live, Sent(np.ones(2), 1, "lr_sum", 0.5, examples=3)))
            if self.options["manual"] and reference.round:
                self.coordinator_ends_round(abort=not reference.round.updates)
            self.time_passes(45, set(live))
            if reference.needs_everyone() or not self.observer.has_started:
                for name in sorted(set(self.status.waiting_for) - set(live)):
                    self.member_departs(name, "evicted", returns=False)
        assert (self.status.state, self.status.model) == ("finished", rounds), self.status.detail
        self.agrees_with_reference()

    def _start(self):
        address = self.running.enter_context(self.start_service(self.clock))
        self.coordinator = self.running.enter_context(Coordinator(address, retry_timeout=10))
        self.channel = self.running.enter_context(open_channel(address))
        self.stub = CoordinatorServiceStub(self.channel)
        for site in (*self.sites.values(), *self.displaced):
            site.connect(self.channel)

    def _upload(self, site, fetched, update):
        y = fetched.weights["w"] + (0 if update.untrained else update.step)
        if update.form == "lr_sum":
            given = {"lr_sum": 0.0 if update.untrained else update.value}
        else:
            given = {update.form: {"w": update.value}}
        twin = fetched.weights.get("twin", 0) + (0 if update.untrained else update.step)
        weights = {"w": y, "counter": update.counter, "twin": twin}
        first, *rest = site.upload(fetched.ticket, weights, chunk_bytes=8, **given)
        if update.examples is not None:
            first.header.examples = update.examples
        if update.untrained and update.form != "lr_sum":
            first.header.untrained.extend(range(1 + ("twin" in fetched.weights)))
        return [first, *rest], y

    def _examples_required(self, name):
        is_known = name in self.reference.members and self.reference.members[name].examples
        return 2 if self.options["weighting"] == "examples" and not is_known else None

    def _change(self, method, **fields):
        """Makes one of the coordinator's calls, in a way that can be repeated."""
        kind = getattr(coordinator_pb2, f"{method}Request")
        request = kind(job={"name": self.job_name}, request_id=uuid.uuid4().hex, **fields)
        return self._remember(lambda: getattr(self.stub, method)(request, timeout=CALL_SECONDS))

    def _remember(self, call, site=None):
        self.changes.append((call, answer := call(), site))
        return answer

    def _heard(self, name):
        self.observer.heard_at[name] = self.clock()
        self._follow()

    def _follow(self):
        """After each call that may have changed the job."""
        self.status = self.observer.follow(self.job)

    def _succeeds(self, call, refusal):
        self._refused(call, refusal) if refusal else call()
        return not refusal

    def _refused(self, call, kind):
        with refused(kind):
            call()

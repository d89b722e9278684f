"""One job's state, driven by the rules alone. Blobs are only names, and time is a number."""

from fedscaffold import Participant
from fedscaffold._contract.options import JobOptions, with_options
from fedscaffold_service.aggregation import clear
from fedscaffold_service.algorithms.arrays import MODEL, VARIATE_SUM
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules import closing, membership, presence, schedule, steering, tickets
from fedscaffold_service.rules.records import JobRecord, KeptModel, StoredUpdate
from fedscaffold_service.rules.state import JobState, option_fields
from fedscaffold_service.rules.waiting import waiting_for


class Scenario:
    """Each step ends as a transaction of the service does, by doing what has become due.

    `min_clients` is the number of `members` unless the options say otherwise.
    """

    def __init__(self, members="", **options):
        options = with_options(JobOptions(), {"min_clients": len(members) or 1} | options)
        blobs = {"frozen": None, "initial_variates": None}
        record = JobRecord("job", "instance", "", 0.0, **option_fields(options), **blobs)
        self.state = JobState(record, models=[KeptModel(0, "x0")])
        self.now = 0.0
        self.join(*members)

    def advance(self):
        self.next_run = schedule.advance(self.state, self.now)

    def join(self, *names, examples=None):
        for name in names:
            membership.enroll(self.state, name, examples, Limits(), self.now)
            presence.touch(self.state, name, self.now)
        self.advance()

    def evict(self, name):
        membership.depart(self.state, name, "evicted", "on purpose")
        self.advance()

    def configure(self, **changes):
        steering.configure(self.state, changes, self.now)
        self.advance()

    def wait(self, seconds, *, silent=()):
        """Meanwhile, every present member but the `silent` sends heartbeats."""
        self.now += seconds
        for name in self.state.members.group("present") - set(silent):
            presence.touch(self.state, name, self.now)
        self.advance()

    def lose(self, *names):
        self.wait(2 * self.state.options.presence_timeout, silent=names)

    def ticket(self, name):
        return tickets.pending_ticket(self.state, name)

    def submit(self, *names, magnitude=1.0, **report):
        """Member a's variate from round 3 is the blob "a3"."""
        for name in names:
            ticket = self.ticket(name)
            assert tickets.judge(self.state, name, ticket) == "wanted"
            update = StoredUpdate(1.0, 8, f"{name}{ticket.round}", magnitude)
            tickets.record_spending(self.state, name, Participant(name=name, **report))
            tickets.accept(self.state, name, update, Participant(name=name, **report), self.now)
            self.advance()

    def fail(self, name, reason="on purpose"):
        tickets.record_failure(self.state, name, self.ticket(name), reason, self.now)
        self.advance()

    def commit(self, plan, best=None):
        blobs = {VARIATE_SUM.name: f"total{plan.round.number}" if plan.round else "recomputed"}
        if plan.round:
            blobs[MODEL.name] = f"x{plan.round.number}"
        closing.commit(self.state, plan, closing.Reduced(blobs, {}), best, self.now)
        self.advance()

    def close(self, best=None):
        """Does the arithmetic that must be due, and returns its plan."""
        plan = clear.plan(self.state)
        assert plan is not None, self.detail
        self.commit(plan, best)
        return plan

    def run_round(self, **options):
        self.submit(*self.pending, **options)
        return self.close()

    @property
    def record(self):
        return self.state.record

    @property
    def pending(self):
        return "".join(sorted(self.state.seats.group("pending")))

    @property
    def present(self):
        return "".join(sorted(self.state.members.group("present")))

    @property
    def detail(self):
        return waiting_for(self.state).detail

    @property
    def summary(self):
        return self.state.new_history[-1]

    @property
    def outcomes(self):
        return {each.name: each.outcome for each in self.summary.participants}

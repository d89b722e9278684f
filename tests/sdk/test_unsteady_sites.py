"""Studies and refits with no option but `sites`, whose sites start late, fail, die and pause."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedscaffold.sklearn
import fedscaffold.torch
from fedscaffold import Client, JobNotFound, Policy, WrongState
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:X does not have valid feature names"),
]


def exact():
    return LogisticRegression(solver="newton-cg", tol=1e-12)


class Study:
    tolerance = 1e-6

    def create(self, coordinator, name, sites):
        return fedscaffold.sklearn.create_job(
            coordinator, name, LogisticRegression(), features=[*"xyz"], sites=sites
        )

    def fit(self, client, X, y):
        return fedscaffold.sklearn.train(client, X, y).predict_proba

    def pooled(self, X, y):
        return make_pipeline(StandardScaler(), exact()).fit(X, y).predict_proba


class LargeStudy(Study):
    """One with so many categories, though no row is in any, that it sends no Hessian."""

    tolerance = 1e-5

    def create(self, coordinator, name, sites, **options):
        columns = {"features": [*"xyzw"], "categories": {"w": range(600)}}
        return fedscaffold.sklearn.create_job(
            coordinator, name, LogisticRegression(), sites=sites, **columns, **options
        )

    def fit(self, client, X, y):
        def widened(X):
            return np.column_stack([X, np.full(len(X), np.nan)])

        predict = super().fit(client, widened(X), y)
        return lambda X: predict(widened(X))


class Refit:
    tolerance = 2e-3

    def create(self, coordinator, name, sites, **options):
        layer = torch.nn.Linear(3, 2)
        return fedscaffold.torch.create_refit_job(coordinator, name, layer, sites=sites, **options)

    def fit(self, client, X, y):
        layer = torch.nn.Linear(3, 2)
        fedscaffold.torch.refit(client, layer, [(torch.tensor(X).float(), y)])
        return lambda X: layer(torch.tensor(X).float()).detach().softmax(1)

    def pooled(self, X, y):
        return exact().fit(X, y).predict_proba


KINDS = pytest.mark.parametrize("kind", [Study(), Refit()], ids=["study", "refit"])


def hospitals(sizes, seed=0):
    """Each has its own kind of patients, and its own share of the ill."""
    generator, tables = np.random.default_rng(seed), {}
    for number, size in enumerate(sizes):
        X = generator.normal(generator.normal(size=3), 1, (size, 3))
        risk = X @ generator.normal([1, -1, 0]) + generator.normal()
        tables[f"site-{number}"] = X, (risk > generator.logistic(size=size)).astype(int)
    return tables


def assert_are_pooled(kind, models, tables):
    X, y = map(np.concatenate, zip(*tables.values(), strict=True))
    for model in models:
        np.testing.assert_allclose(model(X), kind.pooled(X, y)(X), atol=kind.tolerance)


class Stopped(Exception):
    pass


def run_site(kind, address, job, name, table, faults):
    """`faults` maps a round to what happens in it, with 0 for the start. None if it never ends."""

    def until_awaited():
        eventually(lambda: name in (s := job.status()).waiting_for and name in s.detail)

    def faulty(rounds):
        for round in rounds:
            if (fault := faults.pop(round.number, None)) == "pause":
                until_awaited()
            elif fault:
                raise Stopped(fault)
            yield round

    if faults.pop(0, None):
        until_awaited()
    with suppress(JobNotFound):
        while True:
            # A site of two rows may share a class with just one other site.
            policy = Policy(min_cell=1)
            with closing(Client(address, job=job.name, name=name, policy=policy)) as client:
                client.rounds = lambda rounds=client.rounds, **given: faulty(rounds(**given))
                try:
                    return kind.fit(client, *table)
                except Stopped as stop:
                    (fault,) = stop.args
                    if fault == "fail":
                        client.__exit__(Stopped, stop, None)
                    elif fault in ("leave", "leave for good"):
                        client.leave()
            until_awaited()
            if fault.endswith("for good"):
                return None


def run_sites(kind, service, job, tables, faults):
    """Each site's model, or None if one has gone for good and the job waits for it."""
    with ThreadPoolExecutor(len(tables)) as pool:
        running = {
            name: pool.submit(run_site, kind, service.address, job, name, table, dict(faults[name]))
            for name, table in tables.items()
        }
        gone = [name for name in tables if "for good" in str(faults[name])]
        try:
            if not gone:
                return [each.result(60) for each in running.values()]
            assert running[gone[0]].result(60) is None
            eventually(lambda: job.status().waiting_for == (gone[0],))
            assert job.status().state == "running"
        finally:
            job.delete()


@KINDS
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_a_job_ends_at_the_pooled_optimum_or_names_whom_it_waits_for(
    kind, service, coordinator, job_name, seed
):
    dice = random.Random(seed)
    tables = hospitals([dice.choice([2, 12, 215, 5000]) for _ in range(dice.randint(3, 4))], seed)
    faults = {
        name: {
            number: dice.choice(["pause", "fail", "die", "leave"])
            for number in dice.sample(range(5), dice.randint(0, 2))
        }
        for name in tables
    }
    if seed % 3 == 2:
        faults["site-1"][dice.randint(1, 4)] = dice.choice(["die for good", "leave for good"])
    job = kind.create(coordinator, job_name, list(tables))
    if models := run_sites(kind, service, job, tables, faults):
        assert_are_pooled(kind, models, tables)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [(2, 3, 4), (5,)], ids=str)
def test_a_refit_goes_on_if_all_its_sites_forget_their_steps(
    service, coordinator, job_name, rounds
):
    tables, kind = hospitals([40, 80, 120]), Refit()
    job = kind.create(coordinator, job_name, list(tables))
    faults = dict.fromkeys(tables, dict.fromkeys(rounds, "die"))
    assert_are_pooled(kind, run_sites(kind, service, job, tables, faults), tables)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LargeStudy(), Refit()], ids=["study", "refit"])
def test_a_search_under_masks_goes_on_after_a_restart(kind, service, coordinator, job_name):
    tables = hospitals([40, 80, 2000])
    job = kind.create(coordinator, job_name, list(tables), secure_aggregation=True)
    faults = {"site-0": {5: "die"}, "site-1": {}, "site-2": {7: "fail"}}
    assert_are_pooled(kind, run_sites(kind, service, job, tables, faults), tables)


@pytest.mark.parametrize("fault", ["restart", "no variates"])
def test_a_refit_recovers_without_a_value_that_masks_could_not_carry(
    service, coordinator, job_name, fault
):
    tables, kind = hospitals([2, 80, 2000]), Refit()
    job = kind.create(coordinator, job_name, list(tables))
    if fault == "no variates":

        def fit(client, X, y):
            def rounds(all=client.rounds, **given):
                for round in all(**given):
                    for tensor in round.correction.values():
                        tensor *= round.number != 4
                    yield round

            client.rounds = rounds
            return Refit.fit(kind, client, X, y)

        kind.fit = fit

    def site(name):
        faults = {4: "die"} if (name, fault) == ("site-0", "restart") else {}
        return run_site(kind, service.address, job, name, tables[name], faults)

    with ThreadPoolExecutor(3) as pool:
        assert_are_pooled(kind, list(pool.map(site, tables)), tables)
    assert max(each.drift for round in job.history() for each in round.participants.values()) < 100


@pytest.mark.slow
def test_a_refit_waits_for_a_site_that_is_killed_and_counts_as_absent(
    service, coordinator, job_name
):
    tables, kind = hospitals([40, 80, 120]), Refit()
    job = kind.create(coordinator, job_name, list(tables))
    job.configure(presence_timeout=0.5)

    def site(name, faults):
        return run_site(kind, service.address, job, name, tables[name], faults)

    with ThreadPoolExecutor(2) as pool:
        others = pool.map(site, ["site-0", "site-1"], [{}, {}])
        site("site-2", {5: "die for good"})
        eventually(lambda: "absent: 'site-2'" in job.status().detail)
        assert job.status().model == 4
        assert_are_pooled(kind, [site("site-2", {}), *others], tables)


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("is_over", [False, True], ids=["running", "finished"])
def test_a_site_outside_the_totals_gets_the_result_and_is_told_that_it_is_not_in_it(
    kind, service, coordinator, job_name, is_over, recwarn
):
    tables, extra = hospitals([40, 80, 120]), hospitals([500], seed=1)["site-0"]
    job = kind.create(coordinator, job_name, list(tables))

    def site(name, faults):
        return run_site(kind, service.address, job, name, tables.get(name, extra), faults)

    with ThreadPoolExecutor(3) as pool:
        others = pool.map(site, ["site-0", "site-1"], [{}, {}])
        site("site-2", {} if is_over else {2: "die for good"})
        late = pool.submit(site, "late", {})
        eventually(lambda: "late" in job.status().members and job.status().members["late"].examples)
        models = [site("site-2", {}), *others, late.result()]
    assert_are_pooled(kind, models, tables)
    assert sum("this site's rows are not in the result" in str(w.message) for w in recwarn) == 1
    assert job.status().members["late"].counted_rounds == 0


@KINDS
def test_a_site_may_restart_with_its_rows_in_another_order_but_not_with_other_rows(
    kind, service, coordinator, job_name
):
    tables = hospitals([40, 80, 120])
    job, (X, y) = kind.create(coordinator, job_name, list(tables)), tables["site-2"]

    def site(name, table, faults):
        return run_site(kind, service.address, job, name, table, faults)

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(site, name, tables[name], {}) for name in ("site-0", "site-1")]
        site("site-2", (X, y), {2: "leave for good"})
        for changed in (X[1:], y[1:]), (X, np.roll(y, 1)), (np.where(X[0, 0] == X, 0, X), y):
            with pytest.raises(WrongState, match="sums over other rows"):
                site("site-2", changed, {})
        assert job.status().model == 1
        models = [site("site-2", (X[::-1].copy(), y[::-1].copy()), {})]
        assert_are_pooled(kind, models + [each.result() for each in others], tables)

import asyncio
import gc
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from fedscaffold import Client, Evaluation, InvalidRequest
from fedscaffold_service import LocalService
from fedscaffold_service.cli.demo.digits import Digits
from fedscaffold_service.simulation import simulate

# Each site pulls w towards the mean of its rows. Its loss is steeper the more rows it has, so
# equal weights give the pooled mean.
SITES = [np.array([0.0]), np.array([2.0, 4.0]), np.array([7.0, 9.0, 11.0])]
POOLED_MEAN = 5.5


def site(client, rows):
    for round in client.rounds():
        w, rate = round.weights["w"], round.config.get("lr", 0.05)
        for _ in range(5):
            w -= rate * (len(rows) * (w - rows.mean()) + round.correction["w"])
        round.submit({"w": w}, lr_sum=5 * rate)


def compare(settings, *, site=site, sites=SITES, model=None, **more):
    usual = {"evaluate": lambda weights: {"w": weights["w"][0]}, "seeds": 1, "baselines": ()}
    arguments = usual | {"progress": False, "rounds": 4, "weighting": "uniform"} | more
    return simulate(model or {"w": np.zeros(1)}, site, sites, settings, **arguments)


@pytest.fixture
def service():
    """One for each test: others here count the process's threads and log lines."""
    with LocalService() as running:
        yield running


def test_each_setting_and_baseline_reaches_its_closed_form():
    settings = {"SCAFFOLD": {}, "FedAvg": {"algorithm": "fedavg"}}
    runs = compare(settings, baselines=("pooled", "local"), rounds=45).runs
    kept, means = (1 - 0.05 * np.arange(1, 4)) ** 5, np.array([0, 3, 9])
    assert {run.setting: run.results["last"]["w"] for run in runs} == pytest.approx(
        {
            "SCAFFOLD": POOLED_MEAN,
            "FedAvg": np.average(means, weights=1 - kept),
            "pooled": POOLED_MEAN,
            "local": means.mean(),
        },
        abs=1e-5,
    )
    assert [run.bytes_moved > 0 for run in runs] == [True, True, False, False]


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"fraction": 0.6, "quorum": 2, "server_momentum": 0.5, "averaging": 0.3},
        {"server_optimizer": "yogi", "server_learning_rate": 0.1, "weighting": "examples"},
    ],
    ids=["plain", "sampled", "weighted"],
)
def test_a_real_job_gives_the_same_bits(service, coordinator, job_name, setting):
    model = {"w": np.random.default_rng(0).normal(size=300).astype(np.float32)}
    seen = []

    def evaluate(weights):
        seen.append(weights["w"].tobytes())
        return {"nothing": 0}

    compare({"it": setting}, model=model, evaluate=evaluate, seeds=[7], weighting="auto")

    job = coordinator.create_job(
        job_name, model, rounds=4, min_clients=3, seed=7, keep_models=5, **setting
    )

    def real_site(number):
        examples = len(SITES[number])
        with Client(service.address, job=job_name, name=f"site-{number}", examples=examples) as c:
            site(c, SITES[number])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(real_site, range(3)))
    models = [*range(5), *["average"] * ("averaging" in setting)]
    assert seen == [job.weights(model)["w"].tobytes() for model in models]
    assert len(set(seen)) == len(seen)


def to_own_mean(client, rows):
    def evaluate(weights):
        errors = np.asarray(rows) - weights["w"][0]
        return Evaluation(
            loss=np.mean(errors**2), examples=len(rows), metrics={"bias": errors.mean()}
        )

    for round in client.rounds(evaluate=evaluate):
        round.submit({"w": np.full(1, np.mean(rows))}, lr_sum=1, examples=len(rows))


def with_no_option(site, sites, **more):
    usual = {"seeds": 1, "progress": False, "rounds": 2, "algorithm": "fedavg"}
    return simulate({"w": np.zeros(1)}, site, sites, {"it": {}}, **usual | more)


def test_sites_weigh_as_their_rows_do():
    def giving_no_examples(client, rows):
        for round in client.rounds():
            round.submit({"w": np.full(1, rows.mean())}, lr_sum=1)

    found = with_no_option(
        giving_no_examples, SITES, evaluate=lambda weights: {"w": weights["w"][0]}
    )
    assert found.runs[0].results["last"]["w"] == pytest.approx(POOLED_MEAN)


def test_sites_whose_rows_cannot_be_counted_weigh_what_their_updates_say():
    sites = [{"rows": rows} for rows in SITES]
    found = with_no_option(lambda c, data: to_own_mean(c, data["rows"]), sites, baselines=())
    assert found.runs[0].results["last"]["sites/bias"] == pytest.approx(0)


def test_the_sites_own_evaluations_are_shown_without_an_evaluate():
    rows = np.concatenate(SITES)
    found = with_no_option(to_own_mean, SITES, averaging=0.5)
    it, pooled, alone = found.runs
    assert [metrics["sites/bias"] for metrics in it.curve.values()] == pytest.approx([5.5, 0, 0])
    assert it.results["average"]["sites/bias"] == pytest.approx(5.5 / 4)
    within = sum(len(each) * each.var() for each in SITES) / len(rows)
    losses = [run.results["last"]["sites/loss"] for run in (it, pooled, alone)]
    assert losses == pytest.approx([rows.var(), rows.var(), within])
    assert found.table()[0]["sites/loss"] == f"{rows.var():.3g}"


def test_a_simulation_that_scores_nothing_says_so(tmp_path):
    found = compare({"it": {}}, evaluate=None)
    found.save(tmp_path / "page.html")
    assert "it: nothing was scored" in repr(found)
    assert "nothing was scored" in found._repr_html_()


def test_a_round_waits_for_every_site_unless_sites_are_dropped():
    def one_stops(client, rows):
        for round in islice(client.rounds(), 2 if client.name == "site-0" else None):
            round.submit(round.weights, lr_sum=1)

    (run,) = compare({"it": {}}, site=one_stops).runs
    assert (run.outcome, "'site-0'" in run.detail) == ("failed", True)
    assert compare({"it": {}}, site=one_stops, drop_rate=1e-9).runs[0].outcome == "finished"


def test_a_seed_fixes_the_model_the_split_the_sites_noise_and_the_drops():
    def noisy(client, rows):
        site(client, rows + np.random.normal() + random.random())

    def once():
        return compare(
            {"it": {"fraction": 0.6}},
            model=lambda: {"w": np.random.normal(size=40)},
            site=noisy,
            sites=lambda seed: [rows + seed for rows in SITES],
            seeds=2,
            drop_rate=0.3,
        ).runs

    state, first = random.getstate(), once()
    assert random.getstate() == state
    random.random()
    assert once() == first
    assert first[0].curve[0] != first[1].curve[0]


def test_sites_drop_at_the_rate_and_scaffold_still_reaches_the_optimum():
    trained = []

    class Counted:
        def __init__(self, client):
            self.client = client

        def rounds(self):
            for round in self.client.rounds():
                trained.append(round.number)
                yield round

    (run,) = compare(
        {"it": {}}, site=lambda c, rows: site(Counted(c), rows), rounds=100, drop_rate=0.3
    ).runs
    assert len(trained) / 300 == pytest.approx(0.7, abs=0.1)
    assert run.results["last"]["w"] == pytest.approx(POOLED_MEAN, abs=1e-4)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_a_run_that_diverges_is_reported_and_the_others_go_on():
    threads = threading.active_count()
    found = compare({"wild": {"config": {"lr": 1e30}}, "tame": {}})
    assert [run.outcome for run in found.runs] == ["diverged", "finished"]
    assert "wild, seed 0: diverged in round" in repr(found)
    assert [row["runs"] for row in found.table()] == ["1 diverged", "1 finished"]
    assert threading.active_count() <= threads


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_a_run_that_diverges_is_named_on_the_page_and_left_out_of_its_charts(tmp_path):
    found = compare({"wild": {"config": {"lr": 1e30}}, "tame": {}})
    found.save(tmp_path / "page.html")
    assert "wild, seed 0: diverged in round" in (tmp_path / "page.html").read_text()
    assert [list(lines) for lines in found._curves().values()] == [["tame"]]


def test_a_run_that_finishes_without_some_sites_names_them():
    def quitter(client, rounds):
        for round in islice(client.rounds(), rounds):
            if client.name == "failing" and round.number > 1:
                round.fail("no data")
            else:
                round.submit(round.weights, lr_sum=1)

    sites = {"never": 0, "early": 3, "failing": None, "a": 4, "b": 4, "c": None, "d": None}
    (run,) = compare({"it": {"min_clients": 5}}, site=quitter, sites=sites, drop_rate=1e-9).runs
    assert run.outcome == "finished"
    assert run.detail.split("; ") == [
        "'never' had no update counted in the simulation",
        "'early' left the simulation early",
        "'failing' failed rounds of the simulation",
    ]


def test_sites_that_are_sampled_or_dropped_as_asked_get_no_note():
    runs = compare(
        {"it": {"fraction": 0.5}}, sites=SITES * 2, rounds=20, drop_rate=0.2, seeds=3
    ).runs
    assert [run.detail for run in runs] == [""] * 3


def test_a_settings_config_adds_to_the_shared_one():
    seen = []

    def noting(client, rows):
        for round in client.rounds():
            seen.append(dict(round.config))
            round.submit(round.weights, lr_sum=1)

    settings = {"it": {"config": {"lr": 2}}, "pooled": {"config": {"steps": 9}}}
    compare(settings, site=noting, sites=SITES[:1], rounds=1, config={"lr": 1, "steps": 5})
    assert seen == [{"lr": 2, "steps": 5}, {"lr": 2, "steps": 9}]


def test_sites_that_diverge_together_log_nothing(caplog):
    (run,) = compare({"it": {"max_update_norm": 0.01}}, sites=[SITES[2]] * 5).runs
    gc.collect()
    assert (run.outcome, caplog.text) == ("diverged", "")


def test_no_site_runs_ahead_in_a_job_that_could_do_without_the_others():
    (run,) = compare({"it": {"min_clients": 1}}, rounds=45).runs
    assert run.results["last"]["w"] == pytest.approx(POOLED_MEAN, abs=1e-4)


@pytest.mark.parametrize("min_clients", [None, 1, 4])
def test_the_first_round_has_every_site(min_clients):
    asked = []

    def noting(client, rows):
        for round in client.rounds():
            asked.append((round.number, client.name))
            round.submit(round.weights, lr_sum=1)

    compare({"it": {"min_clients": min_clients}}, site=noting, sites=SITES * 2, rounds=2)
    seats = [(number, n) for number in (1, 2) for n in range(6)]
    assert sorted(asked) == [(number, f"site-{n}") for number, n in seats]


def test_simulations_in_two_threads_or_one_within_another_repeat_as_they_do_alone():
    def noisy(client, rows):
        for round in client.rounds():
            time.sleep(0.001)  # lets the other thread run
            round.submit({"w": round.weights["w"] + np.random.randn() + random.random()}, lr_sum=1)

    def curve(**more):
        return compare({"it": {"algorithm": "fedavg"}}, site=noisy, **more).runs[0].curve

    def evaluate(weights):
        assert curve() == alone
        return {"w": weights["w"][0]}

    alone = curve()
    with ThreadPoolExecutor(2) as threads:
        assert [each.result() for each in [threads.submit(curve) for _ in "ab"]] == [alone] * 2
    assert curve(evaluate=evaluate) == alone


def test_a_job_that_can_go_no_further_fails_at_once_with_the_reason():
    (run,) = compare({"it": {}}, site=lambda client, rows: None).runs
    assert run.outcome == "failed"
    assert "stalled" in run.detail
    assert "absent: 'site-0', 'site-1', 'site-2'" in run.detail


def test_a_bug_in_the_sites_function_is_raised_with_its_place():
    with pytest.raises(ZeroDivisionError, match="at site 'b', in setting 'it', seed 0"):
        compare(
            {"it": {}},
            site=lambda client, rows: site(client, rows + 1 / int(rows[0])),
            sites={"a": np.ones(1), "b": np.zeros(1)},
        )


def test_it_runs_where_an_event_loop_already_does_as_in_a_notebook():
    async def cell():
        return compare({"<b>": {}}, progress=True)._repr_html_()

    page = asyncio.run(cell())
    assert "<td>&lt;b&gt;</td>" in page
    assert "<img" in page


def test_the_table_gives_the_mean_and_range_and_is_saved_with_its_plot(tmp_path):
    found = compare(
        {"it": {"averaging": 0.5}},
        sites=lambda seed: [np.array([4.0 * seed])],
        evaluate=lambda weights: Evaluation(loss=weights["w"][0], examples=1),
        seeds=[1, 2],
        config={"lr": 1},
        rounds=1,
    )
    assert [(row["model"], row["loss"]) for row in found.table()] == [
        ("last", "6 (4 to 8)"),
        ("average", "3 (2 to 4)"),
    ]
    found.plot(tmp_path / "plot.png")
    found.save(tmp_path / "page.html")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "6 (4 to 8)" in (tmp_path / "page.html").read_text()


def test_sites_can_pool_sums_also_in_the_baselines():
    def from_totals(client, rows):
        client.submit_sums({"x": rows.sum()}, examples=len(rows))
        totals = client.totals()
        for round in client.rounds():
            round.submit({"w": np.full(1, totals.sums["x"] / totals.examples)}, lr_sum=1)

    runs = compare({"it": {}}, site=from_totals, sums={"x": ()}, baselines=["local"]).runs
    assert [run.results["last"]["w"] for run in runs] == pytest.approx([POOLED_MEAN, 4])


def test_a_site_that_holds_rows_back_weighs_what_its_sums_say():
    def on_one_row(client, rows):
        client.submit_sums({"x": 0}, examples=1)
        for round in client.rounds():
            round.submit({"w": rows[:1]}, lr_sum=1)

    (run,) = compare(
        {"it": {"weighting": "auto"}}, algorithm="fedavg", site=on_one_row, sums={"x": ()}
    ).runs
    assert run.results["last"]["w"] == pytest.approx((0 + 2 + 7) / 3)


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ({"ok": {}, "typo": {"server_momentun": 0.5}}, {}, "setting 'typo'.*server_momentun"),
        ({"ok": {}, "late": {"corrected": ["head.*"]}}, {}, "setting 'late'.*matches no"),
        ({"it": {"rounds": None}}, {}, "rounds"),
        ({"algorithm": "fedavg"}, {}, "map names to options"),
        ({"it": {"lr": 0.1}}, {}, "no option 'lr'.*in 'config'"),
        ({"it": {"min_clients": 4}}, {}, "min_clients is 4, but there are 3 sites"),
        ({"it": {}}, {"seed": 5}, r"seeds=\[5\]"),
        ({"it": {}}, {"model": [1, 2]}, "model must be"),
        ({"it": {}}, {"refit": True}, "refit must be a function"),
        ({"it": {}}, {"refit_options": {"rounds": 5}}, "needs refit"),
        ({"it": {}}, {"baselines": True}, "'pooled' or 'local'"),
        ({"it": {}}, {"baselines": "pooled", "sites": [{}]}, "leave 'pooled' out of baselines"),
        ({"it": {}}, {"baselines": "pooled", "sites": [[np.eye(5), np.ones(5)]]}, "as a tuple"),
        ({"it": {}}, {"drop_rate": 1}, "below 1"),
        ({"it": {}}, {"baselines": ["central"]}, "'pooled' or 'local'"),
        ({"it": {}}, {"sites": np.zeros((3, 2))}, "a list or a dict"),
        ({"it": {}}, {"evaluate": lambda weights: 0.9}, "must return metrics"),
    ],
)
def test_a_mistake_is_named_before_any_site_trains(settings, more, message):
    with pytest.raises(InvalidRequest, match=message):
        compare(settings, site=lambda client, rows: pytest.fail("it trained"), **more)


@pytest.mark.slow
def test_with_server_momentum_the_digits_reach_scikit_learns_optimum():
    def train(client, share):
        for round in client.rounds():
            w = round.weights["w"]
            for _ in range(20):
                w -= 0.1 * (share.gradient(w) + round.correction["w"])
            round.submit({"w": w}, lr_sum=2)

    digits = Digits.load()
    optimum = digits.optimum()
    (run,) = compare(
        {"it": {"server_momentum": 0.7}},
        site=train,
        sites=digits.split(),
        model={"w": 0 * optimum},
        evaluate=lambda weights: {"distance": np.linalg.norm(weights["w"] - optimum)},
        rounds=130,
    ).runs
    assert run.results["last"]["distance"] < 2e-5 * np.linalg.norm(optimum)


def test_a_site_that_asks_after_the_last_update_sees_the_new_model():
    seen = []

    def site(client, share):
        for round in client.rounds():
            round.submit({"w": round.weights["w"] + 1 - round.correction["w"]}, lr_sum=1)
            seen.append(client.weights()["w"].item())

    compare({"alone": {}}, site=site, sites=SITES[:1], rounds=2)
    assert seen == [1, 2]


@pytest.mark.parametrize(
    ("metrics", "detail"),
    [
        ({"loss": np.inf, "accuracy": 0.5}, "loss is inf for model 0"),
        ({"error": np.nan}, "error is nan for model 'last'"),
        ({"loss": 1, "precision": np.nan}, ""),
    ],
)
def test_a_run_whose_loss_is_not_finite_has_diverged(metrics, detail):
    def idle(client, data):
        for round in client.rounds():
            round.submit(round.weights, lr_sum=1)

    usual = {"rounds": 1, "seeds": 1, "baselines": (), "progress": False}
    found = simulate(
        {"w": np.ones(1)}, idle, [[0], [0]], {"it": {}}, evaluate=lambda _: metrics, **usual
    )
    assert (found.runs[0].outcome, found.runs[0].detail) == (
        "diverged" if detail else "finished",
        detail,
    )


@pytest.mark.slow
@pytest.mark.parametrize("drop_rate", [0, 0.3])
def test_large_downloads_do_not_wait_in_memory_for_each_sites_turn(drop_rate):
    def site(client, data):
        for round in client.rounds():
            round.weights["w"] -= round.correction["w"] + 1
            round.submit(round.weights, lr_sum=1)

    def evaluate(weights):
        return {"w": weights["w"].mean(), "bytes": tracemalloc.get_traced_memory()[1]}

    usual = {"rounds": 3, "seeds": 1, "baselines": (), "progress": False, "evaluate": evaluate}
    model = {"w": np.zeros(2_000_000, np.float32)}
    tracemalloc.start()
    try:
        (run,) = simulate(model, site, [[0]] * 20, {"it": {}}, drop_rate=drop_rate, **usual).runs
    finally:
        tracemalloc.stop()
    assert run.results["last"]["w"] == pytest.approx(-3, abs=drop_rate)
    assert run.results["last"]["bytes"] < 5 * 20 * model["w"].nbytes

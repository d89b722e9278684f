"""Stateless clients of `variates_on="service"`."""

import json

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from fedscaffold import InvalidRequest, InvalidUpdate, PrivacySpent, WrongState
from fedscaffold_flower import FitRound
from tests.flower.in_process import LocalGrid, fit_result, manager_of, numbers, packed, run
from tests.flower.quadratics import SITES, KeepingSite, StatelessSite, optimum


class Scripted(NumPyClient):
    def __init__(self, act):
        self.act = act

    def fit(self, parameters, config):
        round = FitRound(parameters, config)
        self.act(round)
        return round.result()


def submit_variate(round, value):
    round.submit(round.weights, variate={"0": np.full_like(round.correction["0"], value)})


@pytest.fixture
def stateless(scaffold):
    defaults = {"variates_on": "service", "fraction_evaluate": 0, "min_available_clients": 1}
    return lambda **arguments: scaffold(**defaults | arguments)


@pytest.mark.slow
def test_lost_updates_do_not_move_the_optimum(stateless):
    strategy, sites = stateless(), [StatelessSite(site) for site in SITES]
    sites[0].loses_in, sites[2].loses_in = {1, 3}, {2, 3}
    run(strategy, manager_of(sites), 22)
    assert [len(summary.counted) for summary in strategy.job.history()[:4]] == [3, 3, 2, 4]
    assert strategy.server_model_weights[0] == pytest.approx(optimum(), abs=1e-5)


def test_a_client_is_sent_its_correction(stateless):
    seen = {}

    def site(c_i):
        def act(round):
            seen[c_i] = round.number, round.config, numbers(round.correction.values())
            round.submit(round.weights, variate={"0": np.full(3, c_i)})

        return Scripted(act)

    run(stateless(), manager_of([site(1), site(2), site(6)]), 2)
    config = {"current_server_round": 2}
    assert seen == {1: (2, config, [2]), 2: (2, config, [1]), 6: (2, config, [-3])}


@pytest.mark.parametrize(
    ("metrics", "variates", "c"),
    [
        ({"fedscaffold.lr_sum": 0.5}, (), [2, 4]),
        ({"fedscaffold.lr_sum.0": 0.5, "fedscaffold.lr_sum.1": 2}, (), [2, 1]),
        ({"fedscaffold.form": "variate"}, (7, 8), [7, 8]),
        ({"fedscaffold.form": "variate_delta"}, (7, 8), [8, 9]),
    ],
)
def test_a_reply_names_its_form_in_its_metrics(stateless, metrics, variates, c):
    strategy = stateless(
        initial_parameters=packed(0, 0),
        initial_control_variates=packed(1, 1),
        fit_metrics_aggregation_fn=lambda replies: replies[0][1],
    )
    result = fit_result(-1, -2, *variates, metrics=metrics | {"loss": 3})
    parameters, aggregated = strategy.aggregate_fit(1, [result], [])
    assert (numbers(parameters), aggregated) == ([-1, -2, *c], {"loss": 3})


@pytest.mark.parametrize(
    ("metrics", "variates", "why"),
    [
        ({}, (0,), "needs variates_on='clients'"),
        ({"fedscaffold.form": "delta"}, (0,), "not 'delta'"),
        ({"fedscaffold.form": "variate"}, (), "holds 1 tensors"),
        ({"fedscaffold.lr_sum": "0.5"}, (), "lr_sum must be a number"),
        ({"fedscaffold.lr_sum": -1}, (), "at least 0"),
        ({"fedscaffold.lr_sum.w": 1}, (), "no value for tensor '0'"),
        ({"fedscaffold.lr_sum": 1, "fedscaffold.form": "variate"}, (0,), "exactly one"),
        ({"fedscaffold.lr_sum": 1, "fedscaffold.lr_sum.0": 1}, (), "both"),
    ],
)
def test_a_reply_without_one_clear_form_is_a_failure(stateless, caplog, metrics, variates, why):
    result = fit_result(1, *variates, metrics=metrics)
    assert stateless().aggregate_fit(1, [result], []) == (None, {})
    assert why in caplog.text


def test_what_a_client_submits_reaches_the_history(stateless):
    spent = PrivacySpent(epsilon=2, delta=1e-5)

    def act(round):
        y = round.weights["0"] - 1
        round.submit({"0": y}, lr_sum={"0": 0.5}, examples=7, metrics={"loss": 3}, privacy=spent)
        y += 100

    strategy = stateless()
    run(strategy, manager_of([Scripted(act)]), 1)
    (part,) = strategy.job.history()[0].participants.values()
    assert (part.examples, part.metrics, part.privacy) == (7, {"loss": 3}, spent)
    assert numbers(strategy.server_model_weights + strategy.server_control_variates) == [-1, 2]


def test_a_client_that_leaves_takes_its_variate_along_and_is_no_failure(stateless):
    asked = []

    def leaver(round):
        asked.append(round.number)
        if round.number == 2:
            round.leave()
        submit_variate(round, 9)

    stayer = Scripted(lambda round: submit_variate(round, 1))
    strategy = stateless(accept_failures=False)
    run(strategy, manager_of([Scripted(leaver), stayer]), 3)
    assert (asked, strategy.job.status().model) == ([1, 2], 3)
    assert numbers(strategy.server_control_variates) == [1]


def test_a_clients_mistakes_are_named_where_they_happen(stateless):
    ((_, ins),) = stateless().configure_fit(1, None, manager_of([Scripted(None)]))
    round = FitRound([np.zeros(3), np.zeros(3)], ins.config)
    with pytest.raises(WrongState, match="call submit"):
        round.result()
    with pytest.raises(InvalidUpdate, match="exactly one"):
        round.submit(round.weights)
    round.submit({"w": np.zeros(3)}, lr_sum=1)
    with pytest.raises(InvalidUpdate, match="'0', 'w' is missing or not expected"):
        round.result()
    with pytest.raises(InvalidRequest, match="variates_on='service'"):
        FitRound([np.zeros(3), np.zeros(3)], {"current_server_round": 1})


def under_server_app(strategy, kind, rounds):
    def client_fn(context):
        return kind(SITES[context.node_config["site"]], context.node_config["site"]).to_client()

    grid = LocalGrid(ClientApp(client_fn), [{"site": site} for site in range(4)])
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
    ServerApp(server_fn=lambda context: components)(grid, Context(1, 1, {}, RecordDict(), {}))


@pytest.mark.slow
def test_clients_made_anew_for_each_message_reach_the_optimum_under_a_server_app(stateless):
    strategy = stateless(ask_names=True, fraction_evaluate=0.5)
    under_server_app(strategy, StatelessSite, 15)
    assert strategy.server_model_weights[0] == pytest.approx(optimum(), abs=1e-4)
    assert list(strategy.job.status().members) == [f"flower:{site}" for site in range(4)]


def test_a_server_app_warns_once_that_such_clients_cannot_keep_a_variate(scaffold, caplog):
    under_server_app(scaffold(), KeepingSite, 2)
    assert caplog.text.count("use variates_on='service'") == 1


def test_a_client_refuses_a_layout_that_it_cannot_read_whole(stateless):
    ((_, ins),) = stateless().configure_fit(1, None, manager_of([Scripted(None)]))
    layout = json.loads(ins.config["fedscaffold.layout"]) | {"masked": ["0"]}
    with pytest.raises(InvalidRequest, match="another release"):
        FitRound([np.zeros(3)] * 2, ins.config | {"fedscaffold.layout": json.dumps(layout)})


@pytest.mark.parametrize(
    ("correction", "form", "is_refused"),
    [
        (1, {"lr_sum": 1}, True),
        (1, {"variate": {"0": np.ones(3)}}, True),
        (0, {"lr_sum": 1}, False),
        (1, {"lr_sum": 0}, False),
        (1, {"lr_sum": 1, "untrained": ["0"]}, False),
    ],
)
def test_a_client_may_not_train_without_its_correction(stateless, correction, form, is_refused):
    ((_, ins),) = stateless().configure_fit(1, None, manager_of([Scripted(None)]))
    round = FitRound([np.zeros(3), np.full(3, float(correction))], ins.config)
    if is_refused:
        with pytest.raises(InvalidUpdate, match=r"round\.correction"):
            round.submit(round.weights, **form)
        with pytest.raises(WrongState, match="call submit"):
            round.result()
        assert numbers(round.correction.values()) == [1]
    round.submit(round.weights, **form)
    assert numbers(round.result()[0][:1]) == [0]


@pytest.mark.parametrize(
    "form", [{"lr_sum": 0}, {"lr_sum": 1, "untrained": ["0"]}, {"variate": {}, "untrained": ["0"]}]
)
def test_a_client_that_takes_no_step_gets_c_as_its_variate(stateless, form):
    def act(round):
        if round.number == 1:
            submit_variate(round, 9)
        else:
            round.submit(round.weights, **form)

    strategy = stateless()
    run(strategy, manager_of([Scripted(act), Scripted(lambda round: submit_variate(round, 1))]), 2)
    job = strategy.job
    assert numbers([job.variates(name)["0"] for name in job.status().members]) == [5, 1]
    assert numbers(job.variates().values()) == [3]

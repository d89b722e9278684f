import copy

import numpy as np
import pytest
from flwr.common import FitRes, Parameters
from flwr.server import SimpleClientManager

from fedscaffold import InvalidOption, WrongState
from fedscaffold_flower import Scaffold
from tests.flower.in_process import (
    OK,
    Connection,
    FractionManager,
    evaluation,
    fit_result,
    manager_of,
    numbers,
    packed,
    run,
)
from tests.flower.quadratics import SITES, KeepingSite

MANAGERS = pytest.mark.parametrize("kind", [SimpleClientManager, FractionManager])


def connections(count, kind=SimpleClientManager):
    return manager_of([Connection() for _ in range(count)], kind)


def test_the_server_learning_rate_scales_the_step(scaffold):
    strategy = scaffold(initial_parameters=packed(6), learning_rate=0.25)
    assert numbers(strategy.aggregate_fit(1, [fit_result(46, 2)], [])[0]) == [16, 2]
    strategy.learning_rate = 0.5
    assert numbers(strategy.aggregate_fit(2, [fit_result(20, 1)], [])[0]) == [18, 3]
    assert numbers(strategy.server_model_weights + strategy.server_control_variates) == [18, 3]


def test_example_counts_do_not_weigh_the_updates(scaffold):
    results = [fit_result(y, 0, examples=n) for y, n in [(1, 1), (2, 10), (3, 100)]]
    assert numbers(scaffold().aggregate_fit(1, results, [])[0]) == [2, 0]


def test_results_that_nobody_asked_for_stand_for_fraction_fit_of_the_members(scaffold):
    strategy = scaffold(fraction_fit=0.5)
    for number in (1, 2, 3):
        parameters, _ = strategy.aggregate_fit(number, [fit_result(0, 1), fit_result(0, 3)], [])
        assert numbers(parameters) == [0, number]
    assert strategy.job.status().enrolled == 4


def test_results_need_no_client(scaffold):
    results = [(None, fit_result(y, y)[1]) for y in (1, 3)]
    assert numbers(scaffold().aggregate_fit(1, results, [])[0]) == [2, 2]


@MANAGERS
def test_c_moves_by_the_share_that_was_counted_and_not_the_share_sampled(scaffold, kind):
    strategy = scaffold(fraction_fit=0.5)
    asked = strategy.configure_fit(1, packed(0, 0), connections(10, kind))
    assert [ins.config for _, ins in asked] == [{"current_server_round": 1}] * 5
    results = [fit_result(1, 10, connection=client) for client, _ in asked[:3]]
    assert numbers(strategy.aggregate_fit(1, results, [OSError(), OSError()])[0]) == [1, 3]
    outcomes = [part.outcome for part in strategy.job.history()[0].participants.values()]
    assert sorted(outcomes) == ["counted"] * 3 + ["failed"] * 2


@MANAGERS
def test_configure_fit_all_asks_every_client(scaffold, kind):
    strategy = scaffold(fraction_fit=0.25, on_fit_config_fn=lambda number: {"n": number})
    asked = strategy.configure_fit_all(7, packed(0, 0), connections(8, kind))
    assert [ins.config for _, ins in asked] == [{"n": 7}] * 8


def test_a_round_that_samples_nobody_is_not_opened(scaffold):
    strategy = scaffold(fraction_fit=0.1)
    assert strategy.configure_fit(1, packed(0, 0), connections(4, FractionManager)) == []
    assert strategy.job.status().round is None


def test_one_client_is_enough_when_min_available_clients_says_so(scaffold):
    strategy = scaffold(min_available_clients=1)
    assert len(strategy.configure_fit(1, packed(0, 0), connections(1))) == 1


def test_a_repeated_result_counts_once(scaffold):
    first, second = fit_result(1, 1), fit_result(4, 4)
    assert numbers(scaffold().aggregate_fit(1, [first, first, second], [])[0]) == [2.5, 2.5]


def test_a_result_from_a_client_that_was_not_asked_is_ignored(scaffold, caplog):
    strategy = scaffold()
    asked = strategy.configure_fit(1, packed(0, 0), connections(2))
    results = [fit_result(1, 1, connection=client) for client, _ in asked] + [fit_result(9, 9)]
    assert numbers(strategy.aggregate_fit(1, results, [])[0]) == [1, 1]
    assert "was not asked for" in caplog.text


def test_no_results_change_nothing(scaffold):
    strategy = scaffold()
    assert strategy.aggregate_fit(1, [], [OSError()]) == (None, {})
    strategy.configure_fit(2, packed(0, 0), connections(2))
    assert strategy.aggregate_fit(2, [], [OSError(), OSError()]) == (None, {})
    status = strategy.job.status()
    assert (status.model, status.round) == (0, None)


@pytest.mark.parametrize(("others", "failures"), [([], [OSError()]), ([fit_result(np.nan, 0)], [])])
def test_a_failure_discards_the_round_if_failures_are_not_accepted(scaffold, others, failures):
    strategy = scaffold(accept_failures=False)
    good = [fit_result(5, 5), fit_result(5, 5)][: 2 - len(others)]
    assert strategy.aggregate_fit(1, good + others, failures) == (None, {})
    again = [fit_result(1, 1, connection=client) for client, _ in good + others]
    assert numbers(strategy.aggregate_fit(2, again, [])[0]) == [1, 1]


@pytest.mark.parametrize(
    ("parameters", "why"),
    [
        (packed(np.nan, 0), "'0'"),
        (packed(0, np.inf), "'0'"),
        (packed(np.ones(1), 0), r"has shape (1,), not (3,)"),
        (packed(0, np.ones(1)), r"has shape (1,), not (3,)"),
        (packed(0), "holds 1 tensors, not 1 weights and 1 variates"),
        (packed(0, 0, 0), "holds 3 tensors"),
        (packed(np.array(["a", "b", "c"]), 0), "has dtype <U1"),
        (packed(0, np.ones(3, complex)), "has dtype complex128"),
        (Parameters([b"", b"\x93NUMPY\x01\x00\x02\x00{("], "numpy.ndarray"), "not a NumPy array"),
        (Parameters([blob[:-1] for blob in packed(0, 0).tensors], ""), "not a NumPy array"),
    ],
)
def test_a_malformed_result_is_that_clients_failure(scaffold, caplog, parameters, why):
    strategy = scaffold(fit_metrics_aggregation_fn=lambda metrics: {"clients": len(metrics)})
    bad = Connection(cid="bad"), FitRes(OK, parameters, 1, {})
    new, metrics = strategy.aggregate_fit(1, [bad, fit_result(4, 4)], [])
    assert (numbers(new), metrics) == ([4, 2], {"clients": 1})
    (line,) = [line for line in caplog.messages if "client 'bad'" in line]
    part = strategy.job.history()[0].participants["flower-bad"]
    assert part.outcome == "failed"
    assert why in line
    assert why in part.reason


def test_dtypes_are_those_of_the_initial_parameters(scaffold):
    counter = np.array(2**53 + 1)
    strategy = scaffold(initial_parameters=packed(np.zeros(3, np.float32), np.array(0)))
    big_endian = np.full(3, 1.5, ">f8")
    strategy.aggregate_fit(1, [fit_result(0.5, counter, 1), fit_result(big_endian, counter, 1)], [])
    assert [x.dtype for x in strategy.server_model_weights] == [np.float32, np.int64]
    assert numbers(strategy.server_model_weights) == [1, 2**53 + 1]


def test_metrics_of_every_type_reach_the_callback_and_numbers_reach_the_history(scaffold):
    seen = []
    strategy = scaffold(fit_metrics_aggregation_fn=lambda metrics: seen.extend(metrics) or {"k": 1})
    metrics = {"train - loss": 0.5, "note": "text", "raw": b"\0", "auc": np.inf, "a\nb": 1}
    _, aggregated = strategy.aggregate_fit(1, [fit_result(0, 0, examples=7, metrics=metrics)], [])
    assert (aggregated, seen) == ({"k": 1}, [(7, metrics)])
    assert strategy.job.history()[0].metrics == {"train - loss": 0.5}


def test_more_metrics_than_the_service_takes_do_not_cost_the_update(scaffold):
    metrics = {f"metric {index:0100}": 1.0 for index in range(5000)}
    strategy, client = scaffold(), Connection()
    parameters, _ = strategy.aggregate_fit(
        1, [fit_result(2, 2, metrics=metrics, connection=client)], []
    )
    assert numbers(parameters) == [2, 2]
    assert strategy.aggregate_evaluate(1, [evaluation(3.0, 1, metrics, client)], []) == (3, {})


def test_a_stateless_clients_variate_is_not_mistaken_for_a_change(scaffold, caplog):
    result = fit_result(1, 1, metrics={"fedscaffold.form": "variate"})
    assert scaffold().aggregate_fit(1, [result], []) == (None, {})
    assert "needs variates_on='service'" in caplog.text


@pytest.mark.parametrize(("weighted", "expected"), [(True, 4), (False, 3)])
def test_evaluations_are_averaged_and_filed_under_the_model(scaffold, weighted, expected):
    strategy = scaffold(
        weighted_eval_losses=weighted,
        evaluate_metrics_aggregation_fn=lambda metrics: {"examples": sum(n for n, _ in metrics)},
    )
    fitted = [fit_result(0, 0), fit_result(0, 0)]
    strategy.aggregate_fit(1, fitted, [])
    results = [
        evaluation(loss, examples, {"auc": loss / 10}, client)
        for (client, _), loss, examples in zip(fitted, (1.0, 5.0), (1, 3), strict=True)
    ]
    assert strategy.aggregate_evaluate(1, results, []) == (expected, {"examples": 4})
    (filed,) = strategy.job.evaluations()
    assert (filed.model, filed.loss, len(filed.members)) == (1, expected, 2)
    assert filed.metrics == pytest.approx({"auc": expected / 10})


@pytest.mark.parametrize("bad", [evaluation(np.nan, 1), evaluation(1.0, 0), evaluation(1.0, -1)])
def test_a_malformed_evaluation_is_that_clients_failure(scaffold, caplog, bad):
    results = [bad, evaluation(2.0, 1)]
    assert scaffold().aggregate_evaluate(1, results, []) == (2, {})
    assert f"the evaluation of client '{bad[0].cid}' is left out" in caplog.text
    assert scaffold(accept_failures=False).aggregate_evaluate(1, results, []) == (None, {})


def test_evaluate_fn_gets_the_weights_and_then_the_variates_and_is_recorded(scaffold):
    def evaluate_fn(number, arrays, config):
        return float(number), {"x": numbers(arrays)[0], "c": numbers(arrays)[1]}

    strategy = scaffold(
        initial_parameters=packed(6), initial_control_variates=packed(2), evaluate_fn=evaluate_fn
    )
    assert strategy.evaluate(0, strategy.initialize_parameters(None)) == (0, {"x": 6, "c": 2})
    (filed,) = strategy.job.evaluations()
    assert (filed.model, filed.loss, filed.metrics) == (0, 0, {"c": 2, "x": 6})


@MANAGERS
@pytest.mark.parametrize(("fraction", "evaluators"), [(0, []), (0.5, [2, 2]), (1, [4, 4])])
def test_flowers_server_evaluates_on_fraction_evaluate(scaffold, kind, fraction, evaluators):
    strategy = scaffold(fraction_evaluate=fraction)
    history = run(strategy, manager_of(map(KeepingSite, SITES), kind), 2)
    filed = strategy.job.evaluations()
    assert [len(each.members) for each in filed] == evaluators
    assert [(e.model, pytest.approx(e.loss)) for e in filed] == history.losses_distributed


def test_an_evaluation_that_nobody_asked_for_is_recorded_and_leaves_c_alone(scaffold):
    strategy = scaffold()
    strategy.aggregate_fit(1, [fit_result(1, 1), fit_result(1, 1)], [])
    strategy.aggregate_evaluate(1, [evaluation(loss, 1) for loss in (1.0, 2.0, 6.0)], [])
    assert [(each.model, each.loss) for each in strategy.job.evaluations()] == [(1, 3)]
    assert numbers(strategy.server_control_variates) == [1]


def assign_the_lists(strategy):
    strategy.server_model_weights = [np.full(3, 6.0)]
    strategy.server_control_variates = [np.full(3, 1.0)]


def edit_in_place(strategy):
    strategy.server_model_weights[0] += 6
    strategy.server_control_variates[0][:] = 1


def assign_initial_parameters(strategy):
    strategy.initial_parameters = packed(6, 1)


@pytest.mark.parametrize(
    ("given", "change"),
    [
        (packed(0), assign_the_lists),
        (packed(), assign_the_lists),
        (packed(0, 0, shape=(2, 2)), assign_the_lists),
        (packed(0), edit_in_place),
        (packed(0), assign_initial_parameters),
    ],
)
def test_state_assigned_before_the_job_exists_is_where_training_starts(given, change):
    arguments = {"initial_parameters": given, "initial_control_variates": given}
    with Scaffold(**arguments, learning_rate=0.25) as strategy:
        change(strategy)
        assert numbers(strategy.initial_parameters) == [6, 1]
        assert numbers(strategy.compute_updated_weights([np.full(3, 46.0)])) == [16]
        assert numbers(strategy.aggregate_fit(1, [fit_result(46, 2)], [])[0]) == [16, 3]


@pytest.mark.parametrize("change", [assign_the_lists, assign_initial_parameters])
def test_state_assigned_once_the_job_exists_is_refused_and_not_ignored(scaffold, change):
    strategy = scaffold()
    strategy.job.configure(max_update_norm=5)
    change(strategy)
    with pytest.raises(WrongState, match="cannot be assigned"):
        strategy.configure_fit(1, packed(0, 0), connections(2))
    assert numbers(strategy.server_model_weights) == [0]
    assert strategy.job.status().options.max_update_norm == 5


def test_a_bare_strategy_starts_no_service_for_its_arithmetic(monkeypatch):
    monkeypatch.setattr("fedscaffold_service.LocalService", None)
    strategy = copy.deepcopy(Scaffold(initial_parameters=packed(6), trainable=[0]))
    assert numbers(strategy.compute_updated_control_variates([np.ones(3)])) == [1]


def test_weights_changed_between_rounds_are_ignored_with_one_warning(scaffold, caplog):
    strategy, manager = scaffold(), manager_of(map(KeepingSite, SITES))
    run(strategy, manager, 2)
    assert "are ignored" not in caplog.text
    for number in (3, 4):
        strategy.configure_fit(number, packed(9, 9), manager)
    assert caplog.text.count("the weights passed to the strategy are ignored") == 1


def test_a_subclass_can_choose_the_initial_variates(on_service):
    class FromOnes(Scaffold):
        def initialize_control_variates(self, initial_control_variates, model):
            self.server_control_variates = [np.ones(3)]
            return packed(1)

    strategy = on_service(FromOnes, initial_parameters=packed(0))
    assert numbers(strategy.job.variates().values()) == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variates_on": "server"}, "'clients' or 'service', not 'server'"),
        ({"fraction_fit": 50}, "fraction_fit must be from 0 to 1"),
        ({"fraction_evaluate": "all"}, "fraction_evaluate must be a number"),
        ({"learning_rate": -1}, "learning_rate must be a finite number above 0"),
        ({"retire_after_rounds": 0}, "retire_after_rounds must be"),
        ({"min_available_clients": "2"}, "min_available_clients must be"),
        ({"state_dir": "state"}, "leave it or address out"),
        ({"address": None, "token": "secret"}, "pass its address too"),
    ],
)
def test_a_wrong_option_is_refused_before_a_job_exists(
    scaffold, coordinator, job_name, arguments, message
):
    with pytest.raises(InvalidOption, match=message):
        scaffold(**arguments)
    assert job_name not in [job.name for job in coordinator.jobs()]

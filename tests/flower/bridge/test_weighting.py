"""Sites of unequal size. Their pooled optimum is far from that of equal weights."""

import pytest

from fedscaffold import InvalidOption, JobExists
from tests.flower.in_process import fit_result, manager_of, numbers, run
from tests.flower.quadratics import SITES, KeepingSite, StatelessSite, optimum
from tests.flower.test_serverapp import record, reply, scripted_grid

ROWS = [12, 40, 215, 30]
KINDS = [(KeepingSite, "clients"), (StatelessSite, "service")]


def unequal(kind):
    return [kind(site, rows=rows) for site, rows in zip(SITES, ROWS, strict=True)]


@pytest.mark.slow
def test_sampled_clients_reach_the_pooled_optimum(scaffold):
    strategy = scaffold(weighting="examples", fraction_fit=0.75, fraction_evaluate=0)
    run(strategy, manager_of(unequal(KeepingSite)), 30)
    assert strategy.server_model_weights[0] == pytest.approx(optimum(rows=ROWS), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "variates_on"), KINDS)
def test_nameless_clients_that_come_back_in_another_order_keep_their_weights(
    scaffold, kind, variates_on
):
    arguments = {"weighting": "examples", "variates_on": variates_on, "fraction_evaluate": 0}
    run(scaffold(**arguments), manager_of(unequal(kind)), 2)
    strategy = scaffold(**arguments)
    run(strategy, manager_of(reversed(unequal(kind))), 18)
    assert strategy.server_model_weights[0] == pytest.approx(optimum(rows=ROWS), abs=1e-3)
    assert [member.examples for member in strategy.job.status().members.values()] == ROWS


def test_a_newcomer_does_not_inherit_the_weight_of_a_client_that_has_gone(scaffold):
    strategy = scaffold(weighting="examples", fraction_evaluate=0, retire_after_rounds=2)
    run(strategy, manager_of([KeepingSite(SITES[0], rows=5), KeepingSite(SITES[1], rows=7)]), 1)
    run(strategy, manager_of([KeepingSite(SITES[0], rows=5), KeepingSite(SITES[2], rows=9)]), 3)
    members = strategy.job.status().members.values()
    assert {m.examples: m.state for m in members} == {5: "enrolled", 7: "retired", 9: "enrolled"}


@pytest.mark.parametrize(("arguments", "mean"), [({}, 3), ({"weighting": "examples"}, 4)])
def test_both_strategies_weigh_equally_unless_asked(
    scaffold, message_scaffold, job_name, arguments, mean
):
    results = [fit_result(1, 1, examples=10), fit_result(5, 5, examples=30)]
    assert numbers(scaffold(**arguments).aggregate_fit(1, results, [])[0]) == [mean, mean]

    strategy = message_scaffold(job=f"{job_name}-messages", fraction_evaluate=0, **arguments)
    grid = scripted_grid(reply(record(w=1), num_examples=10), reply(record(w=5), num_examples=30))
    result = strategy.start(grid, record(w=0), num_rounds=1)
    assert numbers([result.arrays["w"].numpy(), strategy.job.variates()["w"]]) == [mean, -mean]


def test_results_without_examples_are_not_weighed_equally_in_silence(scaffold, caplog):
    results = [fit_result(1, 1, examples=0), fit_result(5, 5, examples=0)]
    assert scaffold(weighting="examples").aggregate_fit(1, results, []) == (None, {})
    assert "needs its number of examples" in caplog.text


def test_the_weighting_is_checked_and_fixed(scaffold):
    with pytest.raises(InvalidOption, match="'uniform' or 'examples', not 'auto'"):
        scaffold(weighting="auto")
    scaffold()
    with pytest.raises(JobExists, match="weighting"):
        scaffold(weighting="examples")

import gc
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from fedscaffold import Coordinator, JobExists, ServiceUnavailable, WrongState
from fedscaffold_flower import Scaffold
from fedscaffold_service import LocalService
from tests.flower.in_process import Connection, fit_result, manager_of, numbers, packed, run
from tests.flower.quadratics import SITES, KeepingSite, StatelessSite, optimum
from tests.support.waiting import eventually


def embedded(**arguments):
    return Scaffold(initial_parameters=packed(0), initial_control_variates=packed(0), **arguments)


def named_sites():
    return manager_of(StatelessSite(site, name) for site, name in zip(SITES, "abcd", strict=True))


@pytest.mark.slow
def test_a_run_that_resumes_from_state_dir_gives_the_same_bits(tmp_path, scaffold):
    arguments = {"variates_on": "service", "ask_names": True, "warm_start": True}
    unbroken = scaffold(**arguments)
    run(unbroken, named_sites(), 5)
    for rounds in (1, 2, 2):
        with embedded(state_dir=str(tmp_path), **arguments) as strategy:
            run(strategy, named_sites(), rounds)
            weights, evaluated = strategy.server_model_weights, strategy.job.evaluations()
    assert np.array_equal(weights, unbroken.server_model_weights)
    assert evaluated == unbroken.job.evaluations()
    assert [each.model for each in evaluated] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("clients_restart", [True, False])
@pytest.mark.slow
def test_clients_that_keep_variates_reach_the_optimum_after_a_restart(scaffold, clients_restart):
    sites = [KeepingSite(site) for site in SITES]
    run(scaffold(fraction_evaluate=0), manager_of(sites), 2)
    if clients_restart:
        sites = [KeepingSite(site) for site in SITES]
    strategy = scaffold(fraction_evaluate=0)
    run(strategy, manager_of(reversed(sites)), 18)
    assert strategy.server_model_weights[0] == pytest.approx(optimum(), abs=1e-5)
    assert strategy.job.status().enrolled == 4


def test_a_connection_that_keeps_its_id_keeps_its_member(scaffold):
    before = [Connection(KeepingSite(site)) for site in SITES]
    run(scaffold(), manager_of(before), 1)
    asked = scaffold().configure_fit(1, None, manager_of(reversed(before)))
    for connection, ins in asked:
        assert numbers(ins.parameters)[1] == pytest.approx(connection.client.c_i[0])


def test_callbacks_get_round_numbers_that_go_on_counting(scaffold):
    seen = []

    def note(kind):
        return lambda n: seen.append((kind, n)) or {"current_server_round": n}

    run(scaffold(), manager_of(map(KeepingSite, SITES)), 2)
    strategy = scaffold(
        on_fit_config_fn=note("fit"),
        on_evaluate_config_fn=note("evaluate"),
        evaluate_fn=lambda n, *_: seen.append(("central", n)),
    )
    run(strategy, manager_of(map(KeepingSite, SITES)), 1)
    assert seen == [("central", 2), ("fit", 3), ("central", 3), ("evaluate", 3)]


def test_a_round_that_a_crashed_server_left_open_is_run_again(scaffold):
    scaffold().configure_fit(1, None, manager_of(map(KeepingSite, SITES)))
    strategy = scaffold()
    run(strategy, manager_of(map(KeepingSite, SITES)), 1)
    attempts = strategy.job.history(discarded=True)
    assert [(each.number, len(each.counted)) for each in attempts] == [(1, 0), (1, 4)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial_parameters": packed(0, np.ones(2))}, "'1' is not expected"),
        ({"initial_parameters": packed(np.ones(3, np.float32))}, "float32, not float64"),
        (
            dict.fromkeys(["initial_parameters", "initial_control_variates"], packed(np.ones(4))),
            "4",
        ),
        ({"warm_start": True}, "warm_start"),
    ],
)
def test_a_resumed_job_whose_model_differs_is_refused(scaffold, change, message):
    scaffold().aggregate_fit(1, [fit_result(1, 2)], [])
    with pytest.raises(JobExists, match=message):
        scaffold(**change)
    assert numbers(scaffold(initial_parameters=packed(9)).initialize_parameters(None)) == [1, 2]


def test_strategies_in_one_process_share_a_state_dir_and_the_last_frees_it(tmp_path):
    first = embedded(state_dir=tmp_path)
    first.aggregate_fit(1, [fit_result(1, 2)], [])
    with pytest.raises(JobExists):
        embedded(state_dir=tmp_path, warm_start=True)
    job = embedded(state_dir=f"{tmp_path}/.").job
    first.close()
    gc.collect()
    assert job.status().model == 1
    with pytest.raises(ServiceUnavailable):
        LocalService(state_dir=tmp_path)
    del job
    gc.collect()

    def service_once_freed():
        with suppress(ServiceUnavailable):
            return LocalService(state_dir=tmp_path)

    with eventually(service_once_freed) as service, Coordinator(service.address) as coordinator:
        assert numbers(coordinator.job("flower").weights().values()) == [1]


def test_a_script_that_never_closes_its_strategy_exits_and_leaves_no_files(tmp_path):
    script = (
        "import sys, numpy, flwr.common, fedscaffold_flower\n"
        "x = flwr.common.ndarrays_to_parameters([numpy.zeros(3)])\n"
        "strategy = fedscaffold_flower.Scaffold(initial_parameters=x, trainable=[0])\n"
        "assert 'torch' not in sys.modules\n"
    )
    command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])


def test_a_finished_job_goes_on_only_with_more_rounds(scaffold):
    scaffold().job.finish()
    strategy, manager = scaffold(), manager_of(map(KeepingSite, SITES))
    with pytest.raises(WrongState, match="configure more rounds"):
        run(strategy, manager, 1)
    strategy.job.configure(rounds=1)
    run(strategy, manager, 1)
    assert len(strategy.job.evaluations()[0].members) == 4

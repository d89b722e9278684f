from tests.support.federation import returning


def test_a_rollback_shows_in_every_view_of_the_history(cli, federate):
    federation = federate()
    federation.run_round({"a": returning(1)})
    name = federation.job.name
    assert "a number or best" in cli.error("job", "rollback", name, "latest")
    assert "Model 2 of job" in cli("job", "rollback", name, "0")
    cli("job", "finish", name)
    assert "round 2  rolled back to model 0" in cli("job", "watch", name)
    header, _, last = cli("job", "history", name, "--csv").splitlines()
    assert (header.split(",")[-1], last.split(",")[-1]) == ("rolled_back_to", "0")
    assert cli.json("job", "history", name)["rounds"][1]["rolled_back_to"] == 0


def test_a_fork_takes_a_model_and_sets_or_resets_fixed_options(cli, federate, coordinator):
    federation = federate(rounds=9)
    federation.run_round({"a": returning(1)})
    flags = ("--model", "0", "--algorithm", "fedavg", "--reset", "manual")
    cli("job", "fork", federation.job.name, "fork", *flags)
    fork = coordinator.job("fork")
    options = fork.status().options
    assert (options.algorithm, options.manual, options.rounds) == ("fedavg", False, 9)
    assert fork.weights()["w"][0] == 0


def test_a_rollback_of_a_finished_job_adds_no_round_to_those_done(cli, federate):
    federation = federate(rounds=1)
    federation.run_round({"a": returning(1)})
    assert federation.job.rollback(0) == 2
    assert "rounds done  0 of 1 (rollbacks took 2)" in cli("job", "status", federation.job.name)

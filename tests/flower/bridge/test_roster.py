import pytest

from tests.flower.in_process import Connection, disconnect, manager_of, run
from tests.flower.quadratics import SITES, KeepingSite, StatelessSite, optimum


@pytest.fixture
def stateless(scaffold):
    return lambda **arguments: scaffold(variates_on="service", fraction_evaluate=0, **arguments)


def states(strategy):
    return {name: member.state for name, member in strategy.job.status().members.items()}


def test_a_new_connection_takes_over_a_vacant_member_and_only_then_enrolls(stateless):
    strategy, sites = stateless(), [StatelessSite(site) for site in SITES]
    manager = manager_of([Connection(sites[0], "a"), Connection(sites[1], "b")])
    run(strategy, manager, 1)
    disconnect(manager, sites[0])
    manager.register(Connection(sites[2], "c"))
    manager.register(Connection(sites[3], "d"))
    run(strategy, manager, 1)
    assert strategy.job.history()[-1].counted == ["flower-a", "flower-b", "flower-d"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "variates_on"), [(KeepingSite, "clients"), (StatelessSite, "service")]
)
def test_a_client_that_never_comes_back_is_retired(scaffold, kind, variates_on):
    strategy = scaffold(variates_on=variates_on, retire_after_rounds=2, fraction_evaluate=0)
    sites = [kind(site) for site in SITES]
    manager = manager_of(sites)
    run(strategy, manager, 2)
    disconnect(manager, sites[2])
    run(strategy, manager, 18)
    assert sorted(states(strategy).values()) == ["enrolled"] * 3 + ["retired"]
    others = optimum([*SITES[:2], SITES[3]])
    assert strategy.server_model_weights[0] == pytest.approx(others, abs=1e-5)


def test_a_named_client_is_the_same_member_on_every_connection(scaffold):
    strategy = scaffold(ask_names=True, fraction_evaluate=0)
    first = [KeepingSite(site, name) for site, name in zip(SITES, ["a", "b", 3, "é"], strict=True)]
    run(strategy, manager_of(first), 1)
    second = [KeepingSite(site.site, site.name) for site in first]
    second[3].name = "e\N{COMBINING ACUTE ACCENT}"
    run(strategy, manager_of(reversed(second)), 1)
    assert set(states(strategy)) == {"flower:a", "flower:b", "flower:3", "flower:é"}
    for old, new in zip(first, second, strict=True):
        assert new.received[0][1] == pytest.approx(old.c_i)


def test_a_client_without_a_name_never_takes_a_named_members_place(stateless):
    strategy = stateless(ask_names=True, min_available_clients=1)
    run(strategy, manager_of([StatelessSite(SITES[0], "a")]), 1)
    run(strategy, manager_of([Connection(StatelessSite(SITES[1]), "x")]), 1)
    assert strategy.job.history()[-1].counted == ["flower-x"]


def test_the_newer_of_two_connections_with_one_name_is_the_member(stateless, caplog):
    strategy = stateless(ask_names=True, min_available_clients=1)
    older, newer = StatelessSite(SITES[0], "a"), StatelessSite(SITES[0], "a")
    manager = manager_of([older])
    run(strategy, manager, 1)
    manager.register(Connection(newer))
    run(strategy, manager, 2)
    assert (len(older.received), len(newer.received)) == (1, 2)
    assert caplog.text.count("a newer connection has its name") == 1


@pytest.mark.parametrize("name", ["", " a", "a\x1b[2J", b"a", "a" * 10_000])
def test_a_client_with_an_unusable_name_is_left_out(stateless, caplog, name):
    strategy = stateless(ask_names=True)
    run(strategy, manager_of([StatelessSite(SITES[0], name), StatelessSite(SITES[1], "b")]), 1)
    assert strategy.job.history()[0].counted == ["flower:b"]
    assert "gets no more work" in caplog.text
    assert "\x1b[2J" not in caplog.text


def test_clients_are_not_asked_for_names_unless_the_strategy_is_told_to(stateless):
    strategy = stateless(min_available_clients=1)
    run(strategy, manager_of([Connection(StatelessSite(SITES[0], "a"), "x")]), 1)
    assert states(strategy) == {"flower-x": "enrolled"}


def test_an_evicted_client_gets_no_work_until_it_is_enrolled_again(stateless):
    strategy = stateless(ask_names=True)
    sites = [StatelessSite(site, name) for site, name in zip(SITES, "abcd", strict=True)]
    run(strategy, manager_of(sites), 1)
    strategy.job.evict("flower:a")
    manager = manager_of(sites)
    run(strategy, manager, 1)
    assert (len(sites[0].received), states(strategy)["flower:a"]) == (1, "evicted")
    strategy.job.enroll("flower:a")
    run(strategy, manager, 1)
    assert len(strategy.job.history()[-1].counted) == 4


def test_a_client_evicted_in_mid_round_does_not_end_the_run(stateless):
    strategy = stateless(ask_names=True)

    class Evicted(StatelessSite):
        def train(self, parameters, config):
            strategy.job.evict("flower:a")
            return super().train(parameters, config)

    run(strategy, manager_of([Evicted(SITES[0], "a"), StatelessSite(SITES[1], "b")]), 2)
    assert [summary.counted for summary in strategy.job.history()] == [["flower:b"]] * 2


def test_a_client_evicted_just_before_its_round_opens_does_not_end_the_run(stateless):
    def config(number):
        strategy.job.evict("flower-a")
        return {"current_server_round": number}

    strategy = stateless(on_fit_config_fn=config)
    run(strategy, manager_of(Connection(StatelessSite(SITES[0]), cid) for cid in "ab"), 1)
    assert strategy.job.history()[0].counted == ["flower-b"]

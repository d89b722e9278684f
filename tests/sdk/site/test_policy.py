"""What a site's policy refuses, and what the coordinator learns of that."""

import pytest

from fedscaffold import Evaluation, InvalidRequest, Policy, PolicyRefusal, PrivacySpent, WrongState
from tests.support.federation import filled, returning

TOML = 'min_cell = 10\nmin_rows = 20  # ours\ncolumns = ["age", "größe"]\nmin_sites = 3\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_has_the_same_keys(tmp_path, encoding, newline):
    (tmp_path / "policy.toml").write_text(TOML, encoding, newline=newline)
    expected = Policy(min_cell=10, min_rows=20, columns=["age", "größe"], min_sites=3)
    assert Policy.from_file(tmp_path / "policy.toml") == expected


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("min-cell = 10", "no rule 'min-cell'; did you mean min_cell"),
        ("[policy]\nmin_cell = 10", "no rule 'policy'; the rules are"),
        ('min_cell = "ten"', "min_cell must be"),
        ("min_sites = 0", "min_sites must be"),
        ("min_rows = true", "min_rows must be"),
        ('columns = "age"', "columns must be a list"),
        ("min_cell: 10", "line 1"),
        ("", "it is empty"),
        ("\N{BYTE ORDER MARK}\r\n", "it is empty"),
        (None, "No such file"),
    ],
)
def test_a_file_that_would_not_protect_as_meant_is_refused(tmp_path, text, why):
    if text is not None:
        (tmp_path / "policy.toml").write_text(text, "utf-8")
    with pytest.raises(InvalidRequest, match=rf"policy\.toml: .*{why}"):
        Policy.from_file(tmp_path / "policy.toml")


def test_a_path_is_no_policy(federate):
    with pytest.raises(InvalidRequest, match=r"Policy\.from_file"):
        federate().join("a", policy="policy.toml")


@pytest.mark.parametrize(
    ("min_rows", "has_token", "rows", "is_sent"),
    [
        (None, False, 1, True),
        (None, True, 9, False),
        (None, True, 10, True),
        (50, False, 49, False),
        (1, True, 1, True),
    ],
)
def test_metrics_and_evaluations_of_too_few_rows_stay(federate, min_rows, has_token, rows, is_sent):
    sites = federate()
    token = sites.job.issue_token("a") if has_token else None
    sites.join("a", token=token, policy=Policy(min_rows=min_rows)).job.open_round()
    round = next(sites["a"].rounds(evaluate=lambda _: Evaluation(loss=1, examples=rows)))
    round.submit(filled(1), lr_sum=1, examples=rows, metrics={"loss": 1})
    sent = sites.job.close_round().metrics, sites.job.evaluations()
    assert list(map(bool, sent)) == [is_sent] * 2
    assert len(sites.job.status().members["a"].refusals) == (0 if is_sent else 2)


@pytest.mark.parametrize(("others", "options"), [("bc", {"quorum": 2}), ("b", {})])
def test_a_round_that_could_close_with_too_few_sites_is_refused(federate, others, options):
    sites = federate(manual=False, sites=["a", *others], **options)
    sites.join(*others).join("a", policy=Policy(min_sites=3))
    with pytest.raises(PolicyRefusal, match=r"policy \(min_sites\).*fewer than 3 sites"):
        sites.fetch("a")
    assert "the policy of 'a' refuses something (min_sites" in sites.job.status().detail
    assert "policy" not in sites.join("a").job.status().detail


@pytest.mark.parametrize(
    "shrink", [lambda j: j.evict("c"), lambda j: j.configure(quorum=1, round_timeout=1e-3)]
)
def test_the_coordinator_cannot_shrink_a_round_once_it_has_the_update(federate, shrink):
    sites = federate(manual=False, sites=[*"abc"]).join("b", "c")
    sites.join("a", policy=Policy(min_sites=3)).answer("a", "b")
    shrink(sites.job)
    with pytest.raises(TimeoutError):
        sites["b"].fetch_round(timeout=0.2)
    assert sites.job.status().model == 0
    sites.answer("c" if sites.job.status().members["c"].state == "enrolled" else "d")
    assert len(next(sites.job.watch()).counted) == 3


def test_a_manual_round_does_not_close_with_too_few_sites(federate):
    sites = federate().join("b").join("a", policy=Policy(min_sites=2))
    sites.job.open_round()
    returning(1)(sites.fetch("a"))
    with pytest.raises(WrongState, match=r"needs 2 updates, since a site's policy"):
        sites.job.close_round()


def test_sums_stay_where_their_total_could_cover_too_few_sites(federate):
    sites = federate(sums={"n": ()}, min_clients=4).join("a", policy=Policy(min_sites=4))
    with pytest.raises(PolicyRefusal, match="raise min_sum_sites"):
        sites["a"].submit_sums({"n": 1}, examples=1)
    assert sites.job.status().waiting_for == ("a",)


def test_so_do_the_sums_of_an_evaluation(federate):
    sites = federate(min_sum_sites=1).join("b").join("a", policy=Policy(min_sites=2))
    sites.job.open_round()
    for name, value in {"a": 1, "b": 2}.items():
        result = Evaluation(loss=1, examples=10, sums={"n": value})
        returning(1)(next(sites[name].rounds(evaluate=lambda _, result=result: result)))
    sites.job.close_round()
    assert sites.job.totals(0).members == ("b",)
    assert sites.job.evaluations()[0].metric_sites == {"loss": 2}


def test_metrics_of_an_unknown_number_of_rows_stay(federate):
    sites = federate().join("a", policy=Policy(min_rows=10))
    sites.invite("a").submit(filled(1), lr_sum=1, metrics={"loss": 1})
    assert sites.job.close_round().metrics == {}
    assert "training metrics need `examples`" in sites.job.status().detail


def test_a_site_that_has_reported_an_epsilon_does_not_restart_without_privacy(federate):
    sites = federate()
    sites.invite("a").submit(filled(1), lr_sum=1, privacy=PrivacySpent(epsilon=1, delta=1e-5))
    sites.job.close_round()
    with pytest.raises(PolicyRefusal, match="would not cover a round without its Budget"):
        returning(2)(sites.join("a").invite("a"))
    assert sites.job.status().submitted == 0

"""The code offers everything that the docs name, and every method of FL4Health's strategies."""

import inspect
import re

import pytest

from tests.support.repository import ROOT
from tests.system.docs.names import unknown_names
from tests.system.docs.pages import PAGES, name_of

# Other programs' names that no test uses.
NOT_OURS = {
    *("configure_poll", "parameter_packer", "idle_timeout", "pg_upgrade", "ufw", "Watch"),
    *("sent_bytes_total", "perf"),
}
FL4HEALTH = ROOT.parent / "shared/reference/fl4health-scaffold.txt"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_name_argument_and_flag_exists(page):
    assert set(unknown_names(page)) - NOT_OURS == set()


def unknown_in(text, page):
    page.write_text(text)
    return set(unknown_names(page))


@pytest.mark.parametrize(
    ("template", "right", "wrong", "found"),
    [
        ("`{}`", "round_timeout", "round_time_limit", "round_time_limit"),
        ("`{}=3`", "keep_models", "kept_model", "kept_model"),
        ("`job.{}()`", "finish", "leave", "job.leave"),
        ("`job.wait({}=5)`", "timeout", "rounds", "job.wait(rounds=)"),
        ("`Client(..., {}=1)`", "examples", "quorum", "Client(quorum=)"),
        ("`Evaluation.{}`", "from_scores", "from_totals", "Evaluation.from_totals"),
        ("`fedscaffold.torch.{}`", "train", "fitted", "fedscaffold.torch.fitted"),
        ("`rules/{}.py`", "rounds", "wire", "rules/wire.py"),
        ("`FEDSCAFFOLD_{}`", "STATE_DIR", "STATE_FOLDER", "FEDSCAFFOLD_STATE_FOLDER"),
        ("`--{} N`", "max-jobs", "max-job", "--max-job"),
        ("`job {}`", "list", "stop", "job stop"),
        ("`serve --{}`", "insecure", "json", "serve --json"),
        ("```sh\nfedscaffold job list \\\n  --{}\n```", "json", "rounds", "job list --rounds"),
        ("```python\nfrom fedscaffold import {}\n```", "Client", "Site", "fedscaffold.Site"),
        ("```python\nprint(client.{}())\n```", "weights", "wait", "client.wait"),
        (
            "```python\ncoordinator.create_job('j', w, {}=1)\n```",
            *("seed", "tls", "coordinator.create_job(tls=)"),
        ),
    ],
)
def test_a_mistake_is_found(tmp_path, template, right, wrong, found):
    assert unknown_in(template.format(right), tmp_path / "guide.md") == set()
    assert unknown_in(template.format(wrong), tmp_path / "guide.md") == {found}


def test_only_a_guide_may_use_another_librarys_name(tmp_path):
    assert unknown_in("`ddp_fork`", tmp_path / "guide.md") == set()
    assert unknown_in("`ddp_fork`", tmp_path / "reference.md") == {"ddp_fork"}


def lacking_in_the_strategies(page):
    """The page has a line for each class, followed by a line for each of its methods."""
    import fedscaffold_flower

    signatures = re.findall(r"(?m)^(class )?(\w+)\((.*)\)\[source\]$", page)
    assert signatures
    for is_class, name, arguments in signatures:
        if is_class:
            strategy = getattr(fedscaffold_flower, name)
        elif not hasattr(strategy, name):
            yield f"{strategy.__name__}.{name}"
        else:
            methods = [vars(each)[name] for each in strategy.__mro__ if name in vars(each)]
            taken = set()
            for method in methods:
                taken |= (found := inspect.signature(method).parameters).keys()
                if not any(each.kind == each.VAR_KEYWORD for each in found.values()):
                    break
            wanted = set(re.findall(r"(?:^|, )(\w+)", arguments))
            yield from (f"{strategy.__name__}.{name}({each})" for each in wanted - taken)


@pytest.mark.skipif(not FL4HEALTH.exists(), reason="needs FL4Health's API page in ../shared")
def test_the_flower_strategies_have_every_method_of_fl4healths():
    assert list(lacking_in_the_strategies(FL4HEALTH.read_text(encoding="utf-8"))) == []


def test_a_method_or_an_argument_that_a_strategy_lacks_is_found():
    lines = ["class Scaffold()", "__init__(*, model=None, colour=1)", "close()", "fly()"]
    found = lacking_in_the_strategies("".join(f"{line}[source]\n" for line in lines))
    assert list(found) == ["Scaffold.__init__(colour)", "Scaffold.fly"]

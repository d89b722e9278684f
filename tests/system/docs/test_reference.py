"""The reference names everything that the code offers."""

import inspect
import re
import runpy

import pytest

import fedscaffold
from tests.support.repository import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def section(title):
    return REFERENCE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", text))))


def public_names(name):
    yield name
    kind = getattr(fedscaffold, name)
    if not inspect.isclass(kind):
        return
    yield from inspect.get_annotations(kind)
    for member, value in vars(kind).items():
        if not member.startswith("_"):
            yield member
        constructs = member == "__init__" and name in ("Client", "Coordinator")
        if inspect.isfunction(value) and (constructs or not member.startswith("_")):
            yield from list(inspect.signature(value).parameters)[1:]


def test_the_reference_has_every_public_name():
    names = {each for name in fedscaffold.__all__ for each in public_names(name)}
    assert names - words_in_code(section("Job options") + section("Python SDK")) == set()


@pytest.fixture(scope="module")
def regenerated():
    return runpy.run_path(str(ROOT / "scripts/generate-reference"))["regenerated"]


def test_the_generated_parts_are_current(regenerated):
    assert regenerated(REFERENCE) == REFERENCE, "run scripts/generate-reference"


@pytest.mark.parametrize("stale", ["`keep_models` | `3`", "- `job finish`", "`--max-jobs N`"])
def test_a_stale_option_command_or_setting_is_mended(regenerated, stale):
    assert stale in REFERENCE
    assert regenerated(REFERENCE.replace(stale, "stale")) == REFERENCE


def test_a_part_that_the_page_lacks_is_an_error(regenerated):
    with pytest.raises(ValueError, match="no place for limits"):
        regenerated(REFERENCE.replace("<!-- generated: limits -->", ""))

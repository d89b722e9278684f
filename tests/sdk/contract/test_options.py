"""The proto and the docs agree with the table of options."""

import ast
import json
import re
from pathlib import Path

import pytest

from fedscaffold._contract.options import (
    OPTIONS,
    JobOptions,
    options_from_proto,
    options_to_proto,
    proto_field,
    with_options,
)
from fedscaffold.v1 import coordinator_pb2

ROOT = Path(__file__).parents[3]


def test_the_proto_has_a_field_for_each_option_and_no_other():
    fields = coordinator_pb2.JobOptions.DESCRIPTOR.fields_by_name
    assert set(fields) == set(map(proto_field, OPTIONS))
    assert [n for n, f in fields.items() if not (f.has_presence or f.is_repeated)] == []


@pytest.mark.parametrize("name", OPTIONS)
def test_the_protos_comment_gives_the_default(name):
    proto = (ROOT / "proto/fedscaffold/v1/coordinator.proto").read_text(encoding="utf-8")
    message = proto.partition("message JobOptions {")[2]
    comment = re.search(rf"((?:  //.*\n)+)  [\w ]+ {proto_field(name)} =", message)[1]
    said = re.search(r"Default: (\S+)\.\s", comment)[1]
    assert json.loads(said.replace("none", "null")) == OPTIONS[name].default
    assert ("Fixed." in comment) == OPTIONS[name].fixed


def test_the_reference_has_each_option_with_its_default_and_no_other():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    section = page.partition("\n## Job options")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", section, re.MULTILINE)
    assert {name: ast.literal_eval(text) for name, text in rows} == vars(JobOptions())


def test_the_defaults_pass_their_own_checks_and_survive_the_proto():
    sent = options_to_proto(vars(JobOptions()))
    assert with_options(JobOptions(), options_from_proto(sent)) == JobOptions()

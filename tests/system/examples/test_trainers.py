"""No site has every label, so each example must beat what a site could learn alone."""

import re

import pytest

from tests.support.repository import ROOT
from tests.system.examples.scripts import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_the_lightning_example_learns_every_digit(tmp_path):
    output = run(ROOT / "examples/lightning/train.py", tmp_path)
    accuracies = dict(re.findall(r"model (\d+): accuracy ([\d.]+)%", output))
    print(accuracies)
    assert float(accuracies["0"]) < 40
    assert float(accuracies["10"]) > 85


@pytest.mark.parametrize("options", [[], ["--4-bit"]], ids=["32 bits", "4 bits"])
def test_the_lora_examples_exported_adapter_has_learnt_every_department(tmp_path, options):
    output = run(ROOT / "examples/lora/train.py", tmp_path, *options)
    accuracies = dict(re.findall(r"accuracy (\w+): (\d+)%", output))
    print(accuracies)
    assert int(accuracies["before"]) < 60
    assert int(accuracies["after"]) > 80
    assert (tmp_path / "adapter/adapter_model.safetensors").stat().st_size < 1e6

import os
from functools import partial

import pytest

from tests.support.serving import blobs_in, serving
from tests.system.faults.machine import check_against_reference


def test_a_few_random_histories_agree_with_the_reference_and_finish(tmp_path):
    check_against_reference(partial(serving, tmp_path), seed=100, jobs=3, steps=12)
    assert blobs_in(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
def test_random_histories_agree_with_the_reference_and_finish(tmp_path, seed):
    check_against_reference(partial(serving, tmp_path), seed)
    assert blobs_in(tmp_path) == []

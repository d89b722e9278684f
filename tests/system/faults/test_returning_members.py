"""A member that left comes back with the weight that it had."""

import pytest

from tests.support.federation import submit_anyway


@pytest.mark.parametrize("examples", [None, 50])
def test_its_weight_takes_back_the_updates_that_have_none(federate, examples):
    sites = federate(manual=False, rounds=1).join("large", examples=50).join("b", "c")
    sites["large"].leave()
    round = sites.fetch("b")
    assert submit_anyway(round, round.weights, lr_sum=1).status == "accepted"
    sites.join("large", examples=examples)
    assert sites.job.status().submitted == 0

from contextlib import closing

import pytest

from fedscaffold import Unauthenticated
from fedscaffold_flower import Scaffold
from tests.flower.in_process import fit_result, numbers, packed

pytestmark = pytest.mark.usefixtures("no_way_out")


def test_the_bridge_acts_for_every_member_with_the_admin_token_and_not_without(deployment):
    def first_round(token):
        strategy = Scaffold(
            initial_parameters=packed(0),
            initial_control_variates=packed(0),
            address=deployment.address,
            token=token,
            tls=deployment.tls,
        )
        with closing(strategy):
            parameters, _ = strategy.aggregate_fit(1, [fit_result(y, y) for y in (1, 3)], [])
            assert token not in repr(strategy) + repr(vars(strategy))
        return numbers(parameters)

    with pytest.raises(Unauthenticated):
        first_round("wrong")
    assert first_round(deployment.admin_token) == [2, 2]

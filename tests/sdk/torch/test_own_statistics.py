import pytest

from fedscaffold._contract.own_statistics import OWN_LOSS, remedy, shared_are_much_worse


@pytest.mark.parametrize(
    ("loss", "own", "expected"),
    [
        (0.6, 0.1, True),
        (0.12, 0.1, False),
        (0.1, 0.6, False),
        (3e-4, 1e-4, False),
        (-0.2, -0.9, True),
    ],
)
def test_shared_statistics_are_much_worse_only_past_a_clear_gap(loss, own, expected):
    assert shared_are_much_worse(loss, {OWN_LOSS: own}) is expected
    assert not shared_are_much_worse(loss, {"dice": own})


def test_the_remedy_names_the_sites():
    assert "'north', 'south'" in remedy(["north", "south"])

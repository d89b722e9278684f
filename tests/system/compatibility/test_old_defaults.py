"""A job stored in format 2 goes on as it would have under the release that stored it."""

import pytest

from fedscaffold_service import LocalService
from tests.system.compatibility.old_defaults import RECORDED, assert_goes_on_as_recorded, unpack


@pytest.mark.slow
def test_a_state_directory_goes_on_to_the_same_bits(cli, tmp_path):
    with LocalService(unpack("state.tar.xz", tmp_path / "stored")) as service:
        cli("check", "--state-dir", "stored")
        assert_goes_on_as_recorded(service.address)


@pytest.mark.slow
def test_a_backup_goes_on_to_the_same_bits(cli, tmp_path):
    (tmp_path / "restored").mkdir()
    cli("restore", RECORDED / "backup", "--state-dir", "restored")
    cli("check", "--state-dir", "restored")
    with LocalService(tmp_path / "restored") as service:
        assert_goes_on_as_recorded(service.address)

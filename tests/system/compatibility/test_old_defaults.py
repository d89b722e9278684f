"""A job stored in format 2 goes on as it would have under the release that stored it."""

import pytest

from fedscaffold import Coordinator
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


@pytest.mark.slow
def test_a_backup_has_the_history_of_its_state_directory(cli, tmp_path):
    def histories(state_dir):
        with LocalService(state_dir) as service, Coordinator(service.address) as coordinator:
            return {job.name: job.history(discarded=True) for job in coordinator.jobs()}

    (tmp_path / "restored").mkdir()
    cli("restore", RECORDED / "backup", "--state-dir", "restored")
    assert histories(tmp_path / "restored") == histories(unpack("state.tar.xz", tmp_path / "own"))

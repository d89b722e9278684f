import os
import stat
import subprocess
import sys

import pytest

from fedscaffold._contract.files import replacing
from fedscaffold._contract.invitation import Invitation
from fedscaffold.errors import InvalidRequest


def write(path, text, **options):
    with replacing(path, **options) as draft:
        draft.write_text(text)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("keep", "new", "replaced"),
    [(None, 0o600, 0o600), ("mode", 0o644, 0o440), ("owner and mode", 0o600, 0o440)],
)
def test_the_mode_of_a_new_file_and_of_a_replaced_one(tmp_path, request, keep, new, replaced):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    write(path := tmp_path / "file", "old", keep=keep)
    assert mode_of(path) == new
    path.chmod(0o440)
    with replacing(path, keep=keep) as draft:
        assert mode_of(draft.parent) == 0o700
        draft.write_text("new")
    assert (mode_of(path), path.read_text(), os.listdir(tmp_path)) == (replaced, "new", ["file"])


def test_a_secret_is_not_written_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    write(tmp_path / "link", "secret")
    assert os.listdir(tmp_path) == ["link"]


def test_a_failure_leaves_the_old_file_and_names_it(tmp_path):
    write(path := tmp_path / "file", "old")
    with pytest.raises(IsADirectoryError) as caught, replacing(path) as draft:
        draft.parent.write_text("new")
    assert caught.value.filename == str(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


def test_two_writers_that_do_not_overwrite_agree_on_the_first_to_end(tmp_path):
    with replacing(path := tmp_path / ("n" * 255), overwrite=False) as draft:
        draft.write_text("slow")
        write(path, "quick", overwrite=False)
    assert path.read_text() == "quick"


def test_the_sole_writer_removes_what_a_killed_one_left(tmp_path):
    program = """
import os, pathlib, sys
from fedscaffold._contract.files import replacing
with replacing(pathlib.Path(sys.argv[1]), sole_writer=True):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "file"], check=True)
    (tmp_path / ".other.1.partial").mkdir()
    assert len(os.listdir(tmp_path)) == 2
    write(tmp_path / "file", "new", sole_writer=True)
    assert sorted(os.listdir(tmp_path)) == [".other.1.partial", "file"]


@pytest.mark.parametrize("options", [{}, {"keep": "mode"}, {"overwrite": False}])
def test_the_file_is_synced_before_it_appears_and_its_directory_after(
    tmp_path, monkeypatch, options
):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    write(path, "new", **options)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_an_invitation_may_be_named_like_a_token_and_half_a_token_is_not_quoted(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    invitation = Invitation(address="host:1", job="fedscaffold", name="site", token="t", tls=None)
    write(tmp_path / "fedscaffold-site.json", invitation.to_json())
    assert Invitation.read("fedscaffold-site.json") == invitation
    with pytest.raises(InvalidRequest, match=r"^give the path of the invitation, not a token$"):
        Invitation.read("fedscaffold-admin." + "x" * 42)

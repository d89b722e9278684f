import re
import shutil

import pytest

from tests.system.compatibility import protos


def test_the_protos_break_no_released_client():
    assert protos.breaking_changes() == ""


@pytest.mark.parametrize(
    ("file", "before", "after", "complaint"),
    [
        ("tensor", r"total_bytes = 1;", "total_bytes = 2;", "total_bytes"),
        ("tensor", r"\w+ total_bytes = 1;", "reserved 1;", None),
        ("aggregation", r"rpc Heartbeat\(.*;", "", "Heartbeat"),
    ],
    ids=["a renumbered field", "a reserved field", "a deleted call"],
)
def test_only_a_change_that_a_client_would_misread_is_caught(
    tmp_path, file, before, after, complaint
):
    path = shutil.copytree(protos.ROOT / "proto", tmp_path / "proto") / "fedscaffold/v1" / file
    text, count = re.subn(before, after, path.with_suffix(".proto").read_text())
    assert count == 1
    path.with_suffix(".proto").write_text(text)
    found = protos.breaking_changes(tmp_path)
    assert complaint in found if complaint else found == ""

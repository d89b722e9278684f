import pytest

from tests.system.docs.pages import PAGES, examples_of, name_of
from tests.system.docs.running import run_examples

STARTS_ITS_OWN_SERVICE = {"docs/backups.md", "docs/security.md", "examples/heart/README.md"}
# tests/system/cluster/test_page.py runs the first, with the servers that it needs. The second needs
# a SuperLink, with which tests/system/interop runs its app.
NEEDS_OTHER_SERVERS = {"docs/scaling.md", "examples/flower/README.md"}
RUNNABLE = [p for p in PAGES if examples_of(p) and name_of(p) not in NEEDS_OTHER_SERVERS]


@pytest.mark.slow
@pytest.mark.usefixtures("no_way_out")
@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_pages_examples_run(page, tmp_path):
    run_examples(page, tmp_path, service=name_of(page) not in STARTS_ITS_OWN_SERVICE)

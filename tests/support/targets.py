"""Which target of the Makefile runs a test. `pytest --target=NAME` selects that target's tests.

`make test` runs those that are not marked slow. A slow one goes by its folder, and to `test-long`
if its folder is not listed here, so that no test is without a target.
"""

from tests.support.repository import ROOT

TARGET_OF_FOLDER = {
    "tests/service/store": "test-cluster",
    "tests/service/workers": "test-cluster",
    "tests/system/cluster": "test-cluster",
    "tests/system/compatibility": "test-faults",
    "tests/system/compose": "test-compose",
    "tests/system/cuda": "test-cuda",
    "tests/system/dashboard": "test-dashboard",
    "tests/system/docs": "test-docs",
    "tests/system/examples": "test-examples",
    "tests/system/faults": "test-faults",
    "tests/system/install": "test-install",
    "tests/system/interop": "test-interop",
    "tests/system/masks": "test-faults",
    "tests/system/node": "test-node",
}
# All its tests are slow, and merely collecting them would cost each process seconds.
SLOW_TO_IMPORT = ROOT / "tests/sdk/trainers"
OTHER_FOLDERS = "test-long"
SLOW_TARGETS = sorted({*TARGET_OF_FOLDER.values(), OTHER_FOLDERS})


def slow_target_of(file):
    targets = (t for folder, t in TARGET_OF_FOLDER.items() if file.is_relative_to(ROOT / folder))
    return next(targets, OTHER_FOLDERS)


def pytest_addoption(parser):
    parser.addoption("--target", choices=SLOW_TARGETS, help="run the slow tests of this target")


def pytest_configure(config):
    if config.option.target:
        config.option.markexpr = "slow"


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr == "not slow" and collection_path == SLOW_TO_IMPORT:
        return True
    if target := config.option.target:
        files = collection_path.rglob("*.py") if collection_path.is_dir() else [collection_path]
        if target not in map(slow_target_of, files):
            return True
    return None

"""Run by scripts/record-release."""

import sys
from pathlib import Path

from fedscaffold_service.store.schema import FORMAT_VERSION
from tests.system.compatibility import protos, stored_jobs


def main():
    if broken := protos.breaking_changes():
        sys.exit(f"These changes would break clients of the last release:\n{broken}")
    protos.write_image()
    if not (archive := Path(__file__).with_name(f"state-v{FORMAT_VERSION}.tar.xz")).exists():
        stored_jobs.record(archive)


if __name__ == "__main__":
    main()

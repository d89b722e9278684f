"""Compares the protos with the last release's, from which others have generated clients."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.repository import ROOT

IMAGE = Path(__file__).with_name("protos.binpb")
# A field may go once its number is reserved. WIRE alone would let a whole call go too.
RULES = ["WIRE", "RPC_NO_DELETE", "PACKAGE_SERVICE_NO_DELETE"]


def buf(*arguments, cwd=ROOT):
    command = [Path(sys.executable).with_name("buf"), *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def breaking_changes(cwd=ROOT):
    """Against the recorded image, or an empty string."""
    config = {"version": "v2", "modules": [{"path": "proto"}], "breaking": {"use": RULES}}
    result = buf("breaking", "--against", IMAGE, "--config", json.dumps(config), cwd=cwd)
    return (result.stdout + result.stderr or "buf failed") if result.returncode else ""


def write_image():
    buf("build", "--exclude-source-info", "--output", IMAGE).check_returncode()

"""Where a site keeps what it needs after a restart, when its program names no folder."""

import hashlib
import os
from pathlib import Path
from urllib.parse import quote

import platformdirs

PRIVATE = 0o700


def site_folder(name: str, state_dir: str | os.PathLike[str] | None) -> Path:
    if state_dir is not None:
        return Path(state_dir).expanduser()
    return platformdirs.user_state_path("fedscaffold", False) / f"site-{quote(name, '')}"


def job_folder_name(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:32]

"""The soak's processes: one service and its sites."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

_SITE = Path(__file__).with_name("soak_site.py")


@dataclass(frozen=True)
class Footprint:
    round: int
    memory: int
    open_files: int
    blobs: int
    database: int


class Fleet:
    def __init__(self, directory: Path) -> None:
        self.directory, self.address = directory, "127.0.0.1:0"
        self._state_dir = directory / "state"
        self._service: subprocess.Popen[str] | None = None
        self._sites: dict[int, subprocess.Popen[str]] = {}

    def restart_service(self) -> None:
        """Kills it first, if it runs."""
        _kill(self._service)
        serve = ["-m", "fedscaffold_service", "serve", "--listen", self.address, "--state-dir"]
        self._service = self._start("service", *serve, self._state_dir)
        assert self._service.stdout is not None
        if not (line := self._service.stdout.readline()):
            raise RuntimeError(f"the service did not start: {self._last_words('service')}")
        self.address = line.split()[2]

    def restart_site(self, number: int) -> None:
        _kill(self._sites.get(number))
        self._sites[number] = self._start(
            f"site-{number}", _SITE, self.address, number, self.receipts_of(number)
        )

    def receipts_of(self, number: int) -> Path:
        return self.directory / f"site-{number}.receipts"

    def check_alive(self) -> None:
        """No kill of another process may take one down."""
        named = {f"site-{number}": site for number, site in self._sites.items()}
        for name, process in (named | {"service": self._service}).items():
            if process is not None and process.poll():
                raise RuntimeError(f"{name} died by itself: {self._last_words(name)}")

    def wait_for_sites(self) -> None:
        for site in self._sites.values():
            site.wait(120)
        self.check_alive()

    def footprint(self, round: int) -> Footprint:
        """The service's. Its job must be at rest."""
        assert self._service is not None
        process = psutil.Process(self._service.pid)
        return Footprint(
            round,
            process.memory_info().rss,
            process.num_fds(),
            sum(map(_size, (self._state_dir / "blobs").iterdir())),
            sum(map(_size, self._state_dir.glob("state.sqlite*"))),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in (*self._sites.values(), self._service):
            _kill(process)

    def _start(self, name: str, *arguments: object) -> subprocess.Popen[str]:
        with (self.directory / f"{name}.log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    def _last_words(self, name: str) -> str:
        return (self.directory / f"{name}.log").read_text()[-2000:]


def _kill(process: subprocess.Popen[str] | None) -> None:
    if process is not None:
        process.kill()
        process.communicate()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

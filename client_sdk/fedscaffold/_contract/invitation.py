"""What a site needs to join a job: one file, and under `site run` some variables."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.credentials import TLS
from fedscaffold.errors import InvalidRequest

_FORMAT, _VERSION = "fedscaffold-invitation", 1
_PEM_FIELDS = ("ca", "certificate", "key")
_MAX_BYTES = 1 << 20
_TOKEN_STARTS = ("fedscaffold-site.", "fedscaffold-admin.", "fedscaffold-viewer.")


@dataclass(frozen=True, kw_only=True)
class Invitation:
    """A site's address, name and credentials. Any PEM is bytes, so that the file stands alone."""

    address: str
    job: str
    """`NO_JOB` for an identity."""
    name: str
    token: str = field(repr=False)
    tls: TLS | None

    def to_json(self) -> str:
        content: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, **vars(self)}
        if self.tls is not None:
            content["tls"] = {
                name: value.decode() if isinstance(value, bytes) else value
                for name, value in vars(self.tls).items()
                if value is not None
            }
        return json.dumps(content, indent=2) + "\n"

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Invitation":
        if str(path).lstrip().startswith("{"):
            raise InvalidRequest("give the path of the invitation, not its content")
        # Even a token that was cut short must stay out of the messages below.
        if str(path).strip().startswith(_TOKEN_STARTS) and not os.path.exists(path):
            raise InvalidRequest("give the path of the invitation, not a token")
        where = f"the invitation {quoted(os.fspath(path))}"
        content = _load(Path(path).expanduser(), where)
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise InvalidRequest(
                f"{where} was not written by `fedscaffold member invite` or `site invite`"
            )
        if content.get("version") != _VERSION:
            raise InvalidRequest(
                f"{where} has version {quoted(content.get('version'))}, and this fedscaffold "
                f"reads only the number {_VERSION} there; a later one needs an upgrade"
            )
        texts = {name: _text(content, name, where) for name in ("address", "job", "name", "token")}
        return cls(**texts, tls=_tls(content.get("tls"), where))


@dataclass(frozen=True, kw_only=True)
class Assigned:
    """The job that `site run` gives a program. The field `job` travels as FEDSCAFFOLD_JOB."""

    invitation: str
    job: str
    job_instance: str
    policy: str
    """The path of its file, or empty."""
    site_state: str
    site_key: str

    def variables(self) -> dict[str, str]:
        return {f"FEDSCAFFOLD_{name.upper()}": value for name, value in vars(self).items()}

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> "Assigned":
        try:
            return cls(**{f.name: variables[f"FEDSCAFFOLD_{f.name.upper()}"] for f in fields(cls)})
        except KeyError as missing:
            raise InvalidRequest(
                f"{missing.args[0]} is not set; start this program with `fedscaffold site run "
                "INVITATION -- COMMAND`, or join one job with Client.from_file"
            ) from None


def _load(path: Path, where: str) -> object:
    try:
        with path.open("rb") as file:
            return json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        problem = f"cannot read {where}: {error.strerror}"
    except json.JSONDecodeError as error:
        problem = f"{where} is not JSON: {error}"
    except (UnicodeDecodeError, RecursionError):
        problem = f"{where} is not JSON in UTF-8"
    # Raised out here, since the decoder's error carries the whole file.
    raise InvalidRequest(problem)


def _tls(content: object, where: str) -> TLS | None:
    if content is None:
        return None
    if not isinstance(content, dict):
        raise InvalidRequest(f"'tls' in {where} must be an object or null")
    pems = {name: _text(content, name, where).encode() for name in _PEM_FIELDS if name in content}
    server_name = _text(content, "server_name", where) if "server_name" in content else None
    return TLS(**pems, server_name=server_name)


def _text(content: dict[str, Any], name: str, where: str) -> str:
    if not isinstance(value := content.get(name), str):
        raise InvalidRequest(f"{where} lacks the string {name!r}")
    return value

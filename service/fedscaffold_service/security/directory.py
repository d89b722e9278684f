"""The files of a credentials directory."""

from pathlib import Path

from fedscaffold._contract.files import replacing
from fedscaffold.errors import InvalidRequest


class CredentialsDirectory:
    """The paths of the files. A copy needs only those in use: no service needs `ca_key`."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        self.ca = path / "ca.crt"
        self.ca_key = path / "ca.key"
        self.server_certificate = path / "server.crt"
        self.server_key = path / "server.key"
        self.admin_certificate = path / "admin.crt"
        self.admin_key = path / "admin.key"
        self.admin_token = path / "admin.token"
        self.viewer_token = path / "viewer.token"

    @classmethod
    def existing(cls, path: Path) -> "CredentialsDirectory":
        directory = cls(path)
        if not directory.path.is_dir():
            raise InvalidRequest(
                f"the credentials directory {str(path)!r} is not a directory; "
                "`fedscaffold init` makes one"
            )
        return directory


def renew(path: Path, content: bytes) -> None:
    """Keeps the owner and mode, or a renewal by root would leave the service unable to read it."""
    with replacing(path, keep="owner and mode") as draft:
        draft.write_bytes(content)

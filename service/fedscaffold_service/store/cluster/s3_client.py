"""boto3's client, set up so that stores other than Amazon's take its requests too."""

import base64
import hashlib
import os
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import boto3
from botocore.config import Config

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

ATTEMPTS = 4
_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
    connect_timeout=5,
    read_timeout=60,
    max_pool_connections=64,
    # Frames carry their own checksums, and not every S3 server knows the newer kinds.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_KEY_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_making = threading.Lock()


@dataclass(frozen=True)
class Endpoint:
    url: str | None
    """None leaves it to boto3, which follows one of Amazon's buckets to its region."""
    region: str | None

    @classmethod
    def configured(cls) -> Self:
        session = boto3.Session()
        unconfigured = Config(ignore_configured_endpoint_urls=True)  # type: ignore[call-arg]
        url = session.client("s3").meta.endpoint_url
        amazons = session.client("s3", config=unconfigured).meta.endpoint_url
        return cls(None if url == amazons else url, session.region_name)


def client_for(endpoint: Endpoint) -> "S3Client":
    """A client, which is new after a change to a file of keys, since boto3 reads those once."""
    stamps = tuple(_stamp(os.environ.get(name, usual)) for name, usual in _KEY_FILES.items())
    with _making:
        return _client(endpoint, stamps)


@lru_cache(maxsize=4)
def _client(endpoint: Endpoint, stamps: object) -> "S3Client":
    client = boto3.Session().client(
        "s3", endpoint.region, endpoint_url=endpoint.url, config=_CONFIG
    )
    for operation in ("PutObject", "UploadPart", "DeleteObjects"):
        client.meta.events.register(f"before-call.s3.{operation}", _add_md5)
    return client


def _stamp(path: str) -> tuple[int, ...]:
    try:
        found = os.stat(os.path.expanduser(os.path.expandvars(path)))
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns


def _add_md5(params: dict[str, Any], **ignored: object) -> None:
    """Adds Content-MD5, which Object Lock needs on an upload, and older stores on a deletion."""
    if params["context"].get("endpoint_properties", {}).get("backend") == "S3Express":
        return  # Amazon's directory buckets refuse it
    body, digest = params["body"], hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        while chunk := body.read(1 << 18):
            digest.update(chunk)
        body.seek(0)
    params["headers"]["Content-MD5"] = base64.b64encode(digest.digest()).decode()

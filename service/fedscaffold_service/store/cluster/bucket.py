"""Blobs as the objects under one prefix of an S3 bucket."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING, Self

from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from fedscaffold.errors import InvalidRequest, StorageError
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import CorruptBlob
from fedscaffold_service.store.cluster.s3_client import ATTEMPTS, Endpoint, client_for

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import DeletedObjectTypeDef, ObjectIdentifierTypeDef

# S3's own limits. The last part of an object may be smaller than the others.
SMALLEST_PART, MOST_PARTS = 5 << 20, 10_000
_MOST_DELETIONS = 1000
_URL = re.compile(r"s3://([A-Za-z0-9._-]{3,255})(?:/([^?#]*))?", re.IGNORECASE)
_KEY = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Multipart:
    key: Blob
    id: str


@dataclass(frozen=True)
class Bucket:
    """A prefix of a bucket. It is picklable, and each process finds its own credentials."""

    name: str
    prefix: str
    endpoint: Endpoint
    versioned: bool = False
    """Whether a deletion has to name each version of an object."""

    @classmethod
    def parse(cls, url: str) -> Self:
        if (match := _URL.fullmatch(url.strip())) is None:
            raise InvalidRequest(
                "--blobs must be s3://BUCKET or s3://BUCKET/PREFIX; the server and the keys go in "
                "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        try:
            endpoint = Endpoint.configured()
        except (BotoCoreError, ValueError) as error:
            raise InvalidRequest(f"the AWS settings for --blobs are wrong: {error}") from None
        prefix = "".join(f"{part}/" for part in (match[2] or "").split("/") if part)
        return cls(match[1], prefix, endpoint)

    @property
    def url(self) -> str:
        return f"s3://{self.name}/{self.prefix}"

    def under(self, folder: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{folder}/")

    def check_exists(self) -> None:
        """Raises if there is no such bucket. One that is there may give any other refusal."""
        with self._s3("find") as s3:
            try:
                s3.list_objects_v2(Bucket=self.name, Prefix=self.prefix, MaxKeys=1)
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") == "NoSuchBucket":
                    raise

    def read(self, key: Blob, offset: int, size: int) -> bytes:
        if (data := self._get(key, offset, size)) is None:
            raise CorruptBlob(f"blob {key} is missing", key)
        return data

    def read_text(self, name: str) -> str | None:
        data = self._get(name, 0, 4096)
        return None if data is None else data.decode(errors="replace")

    def write_text(self, name: str, text: str) -> None:
        self.put(name, text.encode())

    def put(self, key: Blob, body: bytes | IO[bytes]) -> None:
        with self._s3("write to") as s3:
            s3.put_object(Bucket=self.name, Key=self.prefix + key, Body=body)

    def delete(self, keys: Iterable[Blob]) -> bool:
        """Deletes objects. True if the bucket only hid them, and keeps their versions."""
        objects: list[ObjectIdentifierTypeDef] = []
        for name in (self.prefix + key for key in keys):
            if self.versioned:  # a write that was retried has left two
                versions = self._versions(name)
                objects += ({"Key": name, "VersionId": id} for n, id in versions if n == name)
            else:
                objects.append({"Key": name})
        deleted: list[DeletedObjectTypeDef] = []
        for start in range(0, len(objects), _MOST_DELETIONS):
            with self._s3("delete from") as s3:
                some = objects[start : start + _MOST_DELETIONS]
                reply = s3.delete_objects(Bucket=self.name, Delete={"Objects": some})
            if errors := reply.get("Errors"):
                raise StorageError(f"the service cannot delete from {self.url}: {errors[0]}")
            deleted += reply.get("Deleted", ())
        return not self.versioned and any(each.get("DeleteMarker") for each in deleted)

    def stored(self) -> set[Blob]:
        """Every blob, with those that a deletion has only hidden."""
        if not self.versioned:
            return set(self.keys())
        return {key for name, _ in self._versions(self.prefix) if (key := self._blob_at(name))}

    def keys(self) -> list[Blob]:
        with self._s3("list") as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=self.prefix
            )
            names = (each["Key"] for page in pages for each in page.get("Contents", ()))
            return [key for name in names if (key := self._blob_at(name))]

    def begin(self, key: Blob) -> Multipart:
        with self._s3("write to") as s3:
            reply = s3.create_multipart_upload(Bucket=self.name, Key=self.prefix + key)
        return Multipart(key, reply["UploadId"])

    def put_part(self, upload: Multipart, number: int, body: IO[bytes]) -> str:
        """Uploads a part, counted from 1, and returns its ETag."""
        name = self.prefix + upload.key
        with self._s3("write to") as s3:
            return s3.upload_part(
                Bucket=self.name, Key=name, UploadId=upload.id, PartNumber=number, Body=body
            )["ETag"]

    def complete(self, upload: Multipart, tags: Iterable[str]) -> None:
        with self._s3("write to") as s3:
            s3.complete_multipart_upload(
                Bucket=self.name,
                Key=self.prefix + upload.key,
                UploadId=upload.id,
                MultipartUpload={
                    "Parts": [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(tags, 1)]
                },
            )

    def abort(self, upload: Multipart) -> None:
        with self._s3("delete from") as s3, suppress(s3.exceptions.NoSuchUpload):
            name = self.prefix + upload.key
            s3.abort_multipart_upload(Bucket=self.name, Key=name, UploadId=upload.id)

    def unfinished(self) -> list[Multipart]:
        """The unfinished uploads, whose parts are billed though no list of objects shows them."""
        with self._s3("list") as s3:
            pages = s3.get_paginator("list_multipart_uploads").paginate(
                Bucket=self.name, Prefix=self.prefix
            )
            return [
                Multipart(key, each["UploadId"])
                for page in pages
                for each in page.get("Uploads", ())
                if (key := self._blob_at(each["Key"]))
            ]

    def _versions(self, prefix: str) -> list[tuple[str, str]]:
        with self._s3("list the versions in") as s3:
            pages = s3.get_paginator("list_object_versions").paginate(
                Bucket=self.name, Prefix=prefix
            )
            return [
                (each["Key"], each["VersionId"])
                for page in pages
                for kind in (page.get("Versions", ()), page.get("DeleteMarkers", ()))
                for each in kind
            ]

    def _blob_at(self, name: str) -> Blob | None:
        key = name[len(self.prefix) :]
        return key if name.startswith(self.prefix) and _KEY.fullmatch(key) else None

    def _get(self, key: str, offset: int, size: int) -> bytes | None:
        span, attempts = f"bytes={offset}-{offset + size - 1}", ATTEMPTS
        with self._s3("read from") as s3:
            while True:
                try:
                    reply = s3.get_object(Bucket=self.name, Key=self.prefix + key, Range=span)
                    with closing(reply["Body"]) as body:
                        return body.read()
                except ClientError as error:
                    code = error.response.get("Error", {}).get("Code")
                    if code in ("NoSuchKey", "InvalidRange"):
                        return None if code == "NoSuchKey" else b""
                    raise
                # botocore retries a request, but not the reading of its body.
                except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError, HTTPError):
                    if not (attempts := attempts - 1):
                        raise

    @contextmanager
    def _s3(self, verb: str) -> Iterator["S3Client"]:
        try:
            yield client_for(self.endpoint)
        except (BotoCoreError, ClientError, HTTPError, ResponseParserError, OSError) as error:
            raise StorageError(f"the service cannot {verb} {self.url}: {error}") from error

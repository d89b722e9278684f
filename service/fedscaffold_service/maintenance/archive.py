"""The format of a backup, which is written and read in one pass, so it can go through a pipe.

The first line gives the format version. Entries follow: one CONTENTS, and then for each job a JOB,
a MANIFEST, each BLOB with its FRAMEs, its ROUND_SUMMARYs, its EVALUATIONs, EVALUATION_SUMS and
EVALUATION_TOTALS, and an END. Each entry's checksum is seeded with the one before, so none can be
lost, repeated or moved unnoticed.
"""

import re
import struct
from enum import Enum
from typing import IO

from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from fedscaffold.errors import CorruptData, InvalidRequest
from fedscaffold_service.rules.records import Identity, JobRecord, KeptModel, Member, Seat
from fedscaffold_service.store import schema

FORMAT_VERSION = 1
SIGNATURE = b"fedscaffold backup "

# The kind and the length have a checksum of their own, so a damaged length is never allocated.
_HEAD = struct.Struct("<cQ")
_CHECKSUM = struct.Struct("<Q")


class EntryKind(Enum):
    CONTENTS = b"C"
    JOB = b"J"
    MANIFEST = b"M"
    BLOB = b"B"
    FRAME = b"F"
    ROUND_SUMMARY = b"A"
    EVALUATION = b"V"
    EVALUATION_SUMS = b"S"
    EVALUATION_TOTALS = b"T"
    END = b"E"


class Contents(Struct):
    store_format: int
    """That of the records, and of the way that blobs are cut into frames."""
    created_at: float
    jobs: list[str]
    identities: list[Identity] = []
    """All of them, unless the backup is of chosen jobs."""


class JobEntry(Struct):
    record: JobRecord
    members: list[Member]
    seats: list[Seat] = field(name="invitations")
    models: list[KeptModel]
    identities: list[Identity] = []
    """Those that its members have."""


class EvaluationEntry(Struct):
    model: int
    member: str
    record: str


class SumsEntry(Struct):
    """A row of either table of the evaluations' sums."""

    key: int
    member: str
    record: str
    arrays: bytes


SUMS_TABLES = {
    EntryKind.EVALUATION_SUMS: schema.evaluation_sums,
    EntryKind.EVALUATION_TOTALS: schema.evaluation_totals,
}


class ArchiveWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = 0
        self.nbytes = file.write(b"%s%d\n" % (SIGNATURE, FORMAT_VERSION))

    def write(self, kind: EntryKind, payload: bytes | memoryview = b"") -> None:
        for part in (_HEAD.pack(kind.value, len(payload)), payload):
            self._checksum = xxh3_64_intdigest(part, self._checksum)
            self._file.writelines((part, _CHECKSUM.pack(self._checksum)))
            self.nbytes += len(part) + _CHECKSUM.size


class ArchiveReader:
    """Reads a backup's entries, and hands out nothing that has not passed its checksum."""

    def __init__(self, file: IO[bytes]) -> None:
        line = file.readline(64)
        if (match := re.fullmatch(SIGNATURE + rb"(\d+)\n", line)) is None:
            raise InvalidRequest(
                "this is not a file from `fedscaffold backup`; decompress or decrypt it first"
                if line
                else "the backup is empty"
            )
        if int(match[1]) != FORMAT_VERSION:
            raise InvalidRequest(
                f"the backup has format version {int(match[1])}, and this fedscaffold reads "
                f"version {FORMAT_VERSION}; upgrade fedscaffold"
            )
        self._file = file
        self._checksum = 0
        self._offset = len(line)
        self._head: tuple[EntryKind, int] | None = None

    def next_kind(self) -> EntryKind:
        if self._head is None:
            kind, length = _HEAD.unpack(self._checked(_HEAD.size))
            self._head = EntryKind(kind), length
        return self._head[0]

    def read(self, kind: EntryKind) -> bytes:
        if self.next_kind() is not kind or self._head is None:
            raise CorruptData(f"the backup has no {kind.name} entry at byte {self._offset}")
        length, self._head = self._head[1], None
        return self._checked(length)

    def _checked(self, length: int) -> bytes:
        part, stored = self._file.read(length), self._file.read(_CHECKSUM.size)
        if (found := len(part) + len(stored)) < length + _CHECKSUM.size:
            raise CorruptData(f"the backup is cut short, at byte {self._offset + found}")
        self._checksum = xxh3_64_intdigest(part, self._checksum)
        if stored != _CHECKSUM.pack(self._checksum):
            raise CorruptData(f"the backup is damaged: a checksum fails at byte {self._offset}")
        self._offset += found
        return part

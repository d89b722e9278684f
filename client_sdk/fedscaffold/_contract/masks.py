"""The keys, signatures and masks of secure aggregation, as masking.proto specifies them."""

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from google.protobuf.message import DecodeError

from fedscaffold._contract.manifest import Array
from fedscaffold._contract.wire import raw_bytes
from fedscaffold._contract.words import LARGEST_BOUND, LEAST_RATE, WORD_DTYPES, Roster
from fedscaffold.v1 import masking_pb2

SEED_BYTES = CHECK_BYTES = 16
FINGERPRINT_DIGITS = 32

_OFFER, _MASK = b"fedscaffold offer", b"fedscaffold mask"
_KEY_BYTES = 32
_NEIGHBOURS_EACH_WAY = 16
_AES_BLOCK = 16
_ZEROS = memoryview(bytes(1 << 18))


def fingerprint(signing_key: bytes) -> str:
    return hashlib.sha256(signing_key).hexdigest()[:FINGERPRINT_DIGITS]


def signed(statement: masking_pb2.Statement, key: Ed25519PrivateKey) -> masking_pb2.Offer:
    statement.signing_key = key.public_key().public_bytes_raw()
    data = statement.SerializeToString()
    return masking_pb2.Offer(statement=data, signature=key.sign(_OFFER + data))


def verified(offer: masking_pb2.Offer) -> masking_pb2.Statement:
    """The offer's statement. Raises ValueError unless it is well formed, and signed by its key."""
    try:
        statement = masking_pb2.Statement.FromString(offer.statement)
        key = Ed25519PublicKey.from_public_bytes(statement.signing_key)
        key.verify(offer.signature, _OFFER + offer.statement)
    except (DecodeError, InvalidSignature, ValueError):
        raise ValueError("is not signed by its own signing key") from None
    if not (
        len(statement.exchange_key) == len(statement.given) == _KEY_BYTES
        and len(statement.bits) == len(statement.bounds)
        and set(statement.bits) <= WORD_DTYPES.keys()
        and max(map(abs, statement.bounds), default=0) <= LARGEST_BOUND
        and len(statement.activity) == len(statement.rates) <= len(statement.bounds)
        and all(rate == 0 or LEAST_RATE <= rate <= 1 / LEAST_RATE for rate in statement.rates)
        and all(0 <= skew <= 2 for skew in statement.skews)
    ):
        raise ValueError("has a key, a bound, a width or a rate that masking.proto rules out")
    return statement


class Mask:
    """A sum of key streams, from some byte of an upload on. The check's bytes come first."""

    def __init__(
        self, added: Iterable[bytes] = (), subtracted: Iterable[bytes] = (), offset: int = 0
    ) -> None:
        block, rest = divmod(offset, _AES_BLOCK)
        counter = modes.CTR(block.to_bytes(_AES_BLOCK, "big"))
        self._streams = [
            (combine, Cipher(algorithms.AES(key), counter).encryptor())
            for combine, keys in ((np.add, added), (np.subtract, subtracted))
            for key in keys
        ]
        for _, stream in self._streams:
            stream.update(bytes(rest))
        self._buffer = np.empty(len(_ZEROS) + _AES_BLOCK, np.uint8)

    def apply(self, words: Array) -> Array:
        """Masks the upload's next words, in place, a cache's worth at a time."""
        stride, buffer = len(_ZEROS) // words.itemsize, raw_bytes(self._buffer)
        for start in range(0, words.size, stride):
            part = words[start : start + stride]
            zeros, noise = _ZEROS[: part.nbytes], self._buffer[: part.nbytes].view(words.dtype)
            for combine, stream in self._streams:
                stream.update_into(zeros, buffer)
                combine(part, noise, out=part)
        return words

    def check(self, others: Iterable[bytes] = ()) -> bytes:
        """The masked sum of those checks. It is the first thing to ask of a mask."""
        words = np.frombuffer(b"".join(others), "<i8").reshape(-1, CHECK_BYTES // 8)
        return self.apply(words.sum(0)).tobytes()


def shared_keys(roster: Roster, own: X25519PrivateKey) -> tuple[list[bytes], list[bytes]]:
    """The keys of the masks that a site adds, and of those that it subtracts."""
    keys = [statement.exchange_key for statement in roster.statements]
    place = keys.index(own.public_key().public_bytes_raw())
    ring = sorted(range(len(keys)), key=lambda n: hashlib.sha256(roster.digest + keys[n]).digest())
    middle, reach = ring.index(place), range(-_NEIGHBOURS_EACH_WAY, _NEIGHBOURS_EACH_WAY + 1)
    neighbours = {ring[(middle + step) % len(ring)] for step in reach}

    def shared(other: int) -> bytes:
        info = _MASK + roster.digest + keys[min(place, other)] + keys[max(place, other)]
        secret = own.exchange(X25519PublicKey.from_public_bytes(keys[other]))
        return HKDF(SHA256(), SEED_BYTES, None, info).derive(secret)

    later, earlier = [n for n in neighbours if n > place], [n for n in neighbours if n < place]
    return list(map(shared, later)), list(map(shared, earlier))

"""What the coordinator's programs take from the environment, as the command line does."""

import os
from pathlib import Path

from fedscaffold import TLS

JOB = os.environ.get("DIGITS_JOB", "digits")
ROUNDS = int(os.environ.get("DIGITS_ROUNDS", "300"))

_credentials = Path(os.environ["FEDSCAFFOLD_CREDENTIALS"])
ACCESS = {
    "address": os.environ.get("FEDSCAFFOLD_ADDRESS", "127.0.0.1:50051"),
    "token": _credentials / "admin.token",
    "tls": TLS(
        ca=_credentials / "ca.crt",
        certificate=_credentials / "admin.crt",
        key=_credentials / "admin.key",
    ),
}

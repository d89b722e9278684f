"""The tables, as the latest migration leaves them. A `record` is JSON, from rules/records.py."""

from typing import Any

import sqlalchemy as sa

FORMAT_VERSION = 3
"""The number of the latest migration."""

metadata = sa.MetaData()

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("instance", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False, unique=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("record", sa.Text, nullable=False),
)
identities = sa.Table(
    "identities",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("record", sa.Text, nullable=False),
)


def _job_table(name: str, *columns: sa.Column[Any] | sa.Index) -> sa.Table:
    job = sa.ForeignKey(jobs.c.instance, ondelete="CASCADE")
    return sa.Table(name, metadata, sa.Column("job", sa.String, job, primary_key=True), *columns)


def _keyed_table(name: str, key: type[sa.String | sa.BigInteger], *more: Any) -> sa.Table:
    record = sa.Column("record", sa.Text, nullable=False)
    return _job_table(name, sa.Column("key", key, primary_key=True), *more, record)


# Apart from `jobs`, whose row every commit writes again.
manifests = _job_table("manifests", sa.Column("proto", sa.LargeBinary, nullable=False))
members = _keyed_table("members", sa.String)
seats = _keyed_table("invitations", sa.String)
models = _keyed_table("models", sa.BigInteger)
history = _keyed_table(
    "history",
    sa.BigInteger,
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("attempt", sa.BigInteger, nullable=False),
    sa.Index("history_by_round", "job", "number", "attempt", unique=True),
)
# The key is the model's number, or its negative for the average as it stood after that model.
# The coordinator's own metrics are filed under the empty name.
evaluations = _keyed_table(
    "evaluations",
    sa.BigInteger,
    sa.Column("member", sa.String, primary_key=True),
    # It rises with each write to the job's evaluations. Upgraded and restored rows have 0.
    sa.Column("serial", sa.BigInteger, nullable=False, server_default="0"),
    sa.Index("evaluations_by_serial", "job", "serial"),
)
# A member's sums wait in the first until they have been added to their total, in the second.
evaluation_sums, evaluation_totals = (
    _keyed_table(
        name,
        sa.BigInteger,
        sa.Column("member", sa.String, primary_key=True),
        sa.Column("arrays", sa.LargeBinary, nullable=False),
    )
    for name in ("evaluation_sums", "evaluation_totals")
)

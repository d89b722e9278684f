"""Jobs, with their members, models, history and evaluations."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("instance", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False, unique=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        _record(),
    )
    _create("manifests", sa.Column("proto", sa.LargeBinary, nullable=False))
    _create("members", _key(sa.String), _record())
    _create("invitations", _key(sa.String), _record())
    _create("models", _key(sa.BigInteger), _record())
    _create(
        "history",
        _key(sa.BigInteger),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        _record(),
    )
    op.create_index("history_by_round", "history", ["job", "number", "attempt"], unique=True)
    member = sa.Column("member", sa.String, primary_key=True)
    _create("evaluations", _key(sa.BigInteger), member, _record())


def _create(name: str, *columns: sa.Column[Any]) -> None:
    job = sa.ForeignKey("jobs.instance", ondelete="CASCADE")
    op.create_table(name, sa.Column("job", sa.String, job, primary_key=True), *columns)


def _key(kind: Any) -> sa.Column[Any]:
    return sa.Column("key", kind, primary_key=True)


def _record() -> sa.Column[Any]:
    return sa.Column("record", sa.Text, nullable=False)

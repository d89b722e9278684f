"""Identities, the sums of evaluations, and the order in which evaluations were written."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "identities",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("record", sa.Text, nullable=False),
    )
    serial = sa.Column("serial", sa.BigInteger, nullable=False, server_default="0")
    op.add_column("evaluations", serial)
    op.create_index("evaluations_by_serial", "evaluations", ["job", "serial"])
    for name in ("evaluation_sums", "evaluation_totals"):
        job = sa.ForeignKey("jobs.instance", ondelete="CASCADE")
        op.create_table(
            name,
            sa.Column("job", sa.String, job, primary_key=True),
            sa.Column("key", sa.BigInteger, primary_key=True),
            sa.Column("member", sa.String, primary_key=True),
            sa.Column("arrays", sa.LargeBinary, nullable=False),
            sa.Column("record", sa.Text, nullable=False),
        )

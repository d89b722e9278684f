"""Alembic's migrations. Each one's revision is the format version that it leaves."""

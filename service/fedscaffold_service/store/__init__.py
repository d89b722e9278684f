"""Metadata in SQL, and tensors in immutable blobs.

A blob is written and synced first, and then the row that names it is committed.
"""

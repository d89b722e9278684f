"""Backup, restore and check. They work on the store itself, beside a service or without one."""

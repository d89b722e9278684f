"""The rules of a job, as functions over its state. They do no I/O, and are told the time.

A rule that refuses a request raises before it has changed anything.
"""

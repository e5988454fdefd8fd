"""Threads in an SQLite file."""

from perdure._storage.savers import SqliteSaver

__all__ = ["SqliteSaver"]

"""Threads in an SQLite file, set up from async code."""

from perdure._storage.savers import AsyncSqliteSaver

__all__ = ["AsyncSqliteSaver"]

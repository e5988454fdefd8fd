"""Threads in Postgres, set up from async code."""

from perdure._storage.savers import AsyncPostgresSaver

__all__ = ["AsyncPostgresSaver"]

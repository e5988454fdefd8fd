"""Threads in Postgres."""

from perdure._storage.savers import PostgresSaver

__all__ = ["PostgresSaver"]

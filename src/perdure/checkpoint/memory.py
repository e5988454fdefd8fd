"""Threads in memory."""

from perdure._storage.savers import InMemorySaver
from perdure._storage.savers import InMemorySaver as MemorySaver

__all__ = ["InMemorySaver", "MemorySaver"]

"""A store in this process."""

from perdure._storage.stores.memory import InMemoryStore

__all__ = ["InMemoryStore"]

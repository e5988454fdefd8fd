"""A cache in this process."""

from perdure._storage.caches import InMemoryCache

__all__ = ["InMemoryCache"]

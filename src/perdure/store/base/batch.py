"""A base for stores with an async client."""

from perdure._storage.stores.batched import AsyncBatchedBaseStore

__all__ = ["AsyncBatchedBaseStore"]

"""The cache interface."""

from perdure._storage.caches import BaseCache, FullKey, Namespace, ValueT

__all__ = ["BaseCache", "FullKey", "Namespace", "ValueT"]

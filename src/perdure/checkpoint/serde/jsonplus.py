"""The default serializer."""

from perdure._storage.interop.serde import JsonPlusSerializer

__all__ = ["JsonPlusSerializer"]

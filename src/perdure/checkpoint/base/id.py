"""Checkpoint ids."""

from perdure._storage.interop.base import uuid6

__all__ = ["uuid6"]

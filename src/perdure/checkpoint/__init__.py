"""Savers, which keep threads."""

from perdure._storage.codec.classes import register
from perdure._storage.savers import connect

__all__ = ["connect", "register"]

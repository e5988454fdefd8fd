"""The base of compiled graphs."""

from perdure._api.graph import Pregel

__all__ = ["Pregel"]

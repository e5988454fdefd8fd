"""The base of compiled graphs."""

from perdure._api.graph import Pregel
from perdure._api.protocol import NodeBuilder

__all__ = ["NodeBuilder", "Pregel"]

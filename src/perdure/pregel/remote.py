"""A graph that a server runs."""

from perdure._langchain.remote.graph import RemoteGraph
from perdure._langchain.remote.translation import RemoteException

__all__ = ["RemoteException", "RemoteGraph"]

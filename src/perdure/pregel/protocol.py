"""What every graph offers."""

from perdure._api.protocol import PregelProtocol

__all__ = ["PregelProtocol"]

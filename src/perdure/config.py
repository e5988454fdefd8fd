"""What code inside a node can ask for."""

from perdure._drive.current import get_config, get_store, get_stream_writer

__all__ = ["get_config", "get_store", "get_stream_writer"]

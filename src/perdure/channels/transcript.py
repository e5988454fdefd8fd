"""A conversation as a channel."""

from perdure._langchain.messages import TranscriptChannel

__all__ = ["TranscriptChannel"]

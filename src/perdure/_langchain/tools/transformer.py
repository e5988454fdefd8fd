"""Names of version 3 of `stream_events`, which libraries import and subclass but never need."""

from types import GenericAlias
from typing import Any


class StreamV3Only:
    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} belongs to version 3 of stream_events, which Perdure does not "
            'have. Use stream(stream_mode="tools") or astream_events(version="v2").'
        )


class ToolCallTransformer(StreamV3Only):
    """Accepted by `compile(transformers=)`, which ignores it."""

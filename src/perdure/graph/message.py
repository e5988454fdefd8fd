"""Conversations as state."""

from perdure._langchain.messages import (
    REMOVE_ALL_MESSAGES,
    MessageGraph,
    Messages,
    MessagesState,
    add_messages,
    push_message,
)

__all__ = [
    "REMOVE_ALL_MESSAGES",
    "MessageGraph",
    "Messages",
    "MessagesState",
    "add_messages",
    "push_message",
]

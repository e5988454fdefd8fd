"""Conversations as state."""

from perdure._langchain.messages import (
    REMOVE_ALL_MESSAGES,
    Messages,
    MessagesState,
    add_messages,
)

__all__ = ["REMOVE_ALL_MESSAGES", "Messages", "MessagesState", "add_messages"]

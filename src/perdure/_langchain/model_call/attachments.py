"""Tells images, sound and files from the other blocks of a message."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

KINDS = (
    *("image", "image_url", "input_image", "audio", "input_audio", "video", "media"),
    *("file", "input_file", "document"),
)
_SOURCES = ("url", "base64", "data", "source", "source_type", "file_id", "file_data", "file_uri")


def is_attachment(block: Any) -> bool:
    """A row of data such as `{"type": "file", "name": "a.txt"}` is none."""
    if not (isinstance(block, dict) and block.get("type") in KINDS):
        return False
    return any(key in block for key in (*_SOURCES, block["type"], "image_url", "file_url"))


def attachments_in(message: BaseMessage) -> list[Any]:
    return [*filter(is_attachment, message.content)] if isinstance(message.content, list) else []


def without_attachments(message: BaseMessage, note: str) -> BaseMessage:
    """With `note` in the place of each."""
    if not attachments_in(message):
        return message
    told = {"type": "text", "text": note}
    content = [told if is_attachment(block) else block for block in message.content]
    return message.model_copy(update={"content": content})

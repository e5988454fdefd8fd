"""Turns what a tool returned into the content of its message: text, content blocks or JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from langchain_core.messages import ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from pydantic_core import to_json

_OF_ANY_BLOCK = {"type", "id", "index", "extras", "cache_control", "citations"}
_SOURCES = {"base64", "data", "file_id", "source", "url"}
_OF_MEDIA = {*_SOURCES, "mime_type", "source_type"}
# By type: the keys of which a block needs one, and all that it may have.
_BLOCKS = {
    "text": ({"text"}, {"text", "annotations"}),
    "image": (_SOURCES, _OF_MEDIA),
    "image_url": ({"image_url"}, {"image_url"}),
    "file": ({*_SOURCES, "file"}, {*_OF_MEDIA, "file", "filename"}),
    "document": ({"source"}, {"source", "title", "context"}),
    "search_result": ({"content"}, {"content", "source", "title"}),
}


def content_of(value: Any) -> Any:
    """Messages and Commands stay what they are."""
    if isinstance(value, ToolMessage):
        return value.model_copy(update={"content": content_of(value.content)})
    if isinstance(value, str | ToolOutputMixin):
        return value
    if isinstance(value, list | tuple) and value:
        if all(isinstance(item, ToolOutputMixin) for item in value):
            return list(map(content_of, value))
        if all(map(_is_block, value)):
            return list(value)
    data = _as_data(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _is_block(item: Any) -> bool:
    """A row of data may have a `type` too, and providers refuse it as a block."""
    if not (isinstance(item, dict) and isinstance(kind := item.get("type"), str)):
        return False
    needed, own = _BLOCKS.get(kind, (set(), set()))
    inner = kind in ("image_url", "search_result")
    has_body = any(_is_body(key, item, inner) for key in needed & item.keys())
    has_own_id = str(item.get("id", "lc_")).startswith("lc_")  # as LangChain numbers its blocks
    return has_body and has_own_id and item.keys() <= own | _OF_ANY_BLOCK


def _is_body(key: str, block: dict[str, Any], any_shape: bool) -> bool:
    if key in ("source", "file"):
        return isinstance(block[key], dict)
    if key in ("base64", "data"):
        return isinstance(block[key], str) and "mime_type" in block
    return bool(block[key]) and (any_shape or isinstance(block[key], str))


def _as_data(value: Any) -> Any:
    """Bytes are text if they can be. The tool has run, so this must not fail."""
    for bytes_mode in ("utf8", "base64"):
        with suppress(Exception):
            options: Any = {"bytes_mode": bytes_mode, "inf_nan_mode": "strings"}
            return json.loads(to_json(value, **options, fallback=_simpler))
    with suppress(Exception):  # it holds half a character
        return json.loads(json.dumps(value, default=_simpler))
    return str(value)  # it holds itself


def _simpler(value: Any) -> Any:
    """For what pydantic does not know."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # as arrays and NumPy's numbers have
        return value.tolist()
    if hasattr(value, "__fields_set__"):  # a model of pydantic 1
        return value.dict()
    return msgspec.to_builtins(value, enc_hook=str)

"""One tool of an MCP server as a LangChain tool, and its results as content."""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine
from typing import Any

from langchain_core.tools import BaseTool, ToolException

from perdure._api.effects import effect
from perdure._api.threads import async_driver
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._model.errors import PerdureError


class MCPServerError(PerdureError, ConnectionError):
    """The server could not be started or reached."""


class RemoteTool(BaseTool):
    """Takes its arguments as one dict, since a server may name one `config` or `self`."""

    send: Callable[[Driver, dict[str, Any]], Coroutine[Any, Any, Any]]
    repeatable: bool  # a second call with the same arguments changes nothing more

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (tool_input,), {}

    def _run(self, args: dict[str, Any]) -> Any:
        return self._guarded(lambda arguments: drive(self.send(SYNC, arguments)))(args)

    async def _arun(self, args: dict[str, Any]) -> Any:
        async def send(arguments: dict[str, Any]) -> Any:
            return await self.send(async_driver(), arguments)

        return await self._guarded(send)(args)

    def _guarded(self, send: Callable[[dict[str, Any]], Any]) -> Callable[[dict[str, Any]], Any]:
        """MCP has no idempotency key, so only a person can say whether to call again."""
        if self.repeatable:
            return send
        failures = (ToolException, MCPServerError)  # the server said no, or was never asked
        return effect(send, on_unknown="ask", name=self.name, failures=failures)


def content_in(result: Any) -> Any:
    """The content of a `CallToolResult`. Raises `ToolException` if it reports an error."""
    blocks = [_block(part) for part in result.content]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if (data := result.structured_content) is not None and not _is_told(data, texts):
        texts.append(json.dumps(data, ensure_ascii=False))
        blocks.append({"type": "text", "text": texts[-1]})
    if result.is_error:
        raise ToolException("\n".join(texts) or "The tool failed, and did not say why.")
    if len(texts) == len(blocks):
        return "\n".join(texts)
    return [block for block in blocks if block.get("text") != ""]


def _is_told(data: Any, texts: list[str]) -> bool:
    """Servers should repeat structured content as text. The SDK's wrap a value in "result"."""
    values = [_parsed(text) for text in texts]
    wrapped = [*values, *texts, *([values, texts] if texts else ())]
    return data in values or any(data == {"result": value} for value in wrapped)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _block(part: Any) -> dict[str, Any]:
    if part.type == "image":
        return {"type": "image", "base64": part.data, "mime_type": part.mime_type}
    inner = getattr(part, "resource", part)
    text = getattr(inner, "text", None)
    described = f"[{part.type} {getattr(inner, 'uri', '')}]"
    return {"type": "text", "text": described if text is None else text}

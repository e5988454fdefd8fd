"""The tools of an MCP server, through the official SDK."""

from __future__ import annotations

import asyncio
import atexit
import json
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context
from typing import Any, Self

from langchain_core.tools import BaseTool, ToolException

from perdure._api.threads import async_driver
from perdure._drive.driver import Driver
from perdure._drive.sync import SYNC, drive
from perdure._model.errors import PerdureError
from perdure._model.extras import install_command
from perdure.agents.loops import background_loop
from perdure.agents.permissions import is_listed, names


class MCPServerError(PerdureError, ConnectionError):
    """The server could not be started or reached."""


class MCPServer:
    """Put it in an agent's `tools`. It connects on first use, and again after a lost connection.

    `server` is anything that the SDK's `Client` takes. `prefix` goes before each tool's name.
    A tool needs approval if the server marks it as destructive, or `destructive` lists it.
    """

    def __init__(
        self,
        server: Any,
        *,
        prefix: str = "",
        destructive: Iterable[str] = (),
        timeout: float = 300.0,
    ) -> None:
        _sdk()
        self._server, self._prefix, self._timeout = server, prefix, timeout
        self._destructive = names("destructive", destructive)
        self._headers: Mapping[str, str] | None = None
        # These three belong to the background loop.
        self._client: asyncio.Future[Any] | None = None
        self._closing = asyncio.Event()
        self._holders: set[asyncio.Task[None]] = set()

    @classmethod
    def stdio(
        cls,
        command: str,
        args: Sequence[Any] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: Any = None,
        **options: Any,
    ) -> Self:
        """A program to start. Beyond basics such as PATH, its environment is `env` alone."""
        words = [args] if isinstance(args, str) else [str(word) for word in args]
        parameters = _sdk().StdioServerParameters
        return cls(parameters(command=str(command), args=words, env=env, cwd=cwd), **options)

    @classmethod
    def http(cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Any) -> Self:
        """A server that speaks Streamable HTTP."""
        made = cls(url, **options)
        made._headers = headers
        return made

    def close(self) -> None:
        """Disconnect, which ends a program that it started. It happens at exit too."""
        atexit.unregister(self.close)
        if self._holders:
            drive(_on_loop(SYNC, self._close))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _tools(self, io: Driver) -> list[BaseTool]:
        return [self._tool(listed) for listed in await _on_loop(io, self._list)]

    def _tool(self, listed: Any) -> BaseTool:
        name, hints = self._prefix + listed.name, listed.annotations
        hinted = hints is not None and hints.destructive_hint and not hints.read_only_hint
        named = any(is_listed(one, self._destructive) for one in (name, listed.name))
        return _RemoteTool(
            name=name,
            description=listed.description or listed.name,
            args_schema={"properties": {}, **listed.input_schema},
            metadata={"destructive": bool(hinted or named)},
            send=lambda io, args: _on_loop(io, lambda: self._call(listed.name, args)),
        )

    async def _list(self) -> list[Any]:
        client, tools, cursor = await self._connected(), [], None
        while True:
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools

    async def _call(self, name: str, args: dict[str, Any]) -> Any:
        client, closing = await self._connected(), self._closing
        try:
            result = await client.call_tool(name, args)
        except _sdk().ConnectionClosedError:
            closing.set()  # the call may have taken place, so only the next one reconnects
            raise
        content = _content(result)
        if result.is_error:
            raise ToolException(content)
        return content

    async def _connected(self) -> Any:
        if self._client is None or self._closing.is_set():
            self._client, self._closing = asyncio.Future(), asyncio.Event()
            holder = asyncio.create_task(self._hold(self._client, self._closing), context=Context())
            self._holders.add(holder)
            holder.add_done_callback(self._holders.discard)
            atexit.unregister(self.close)
            atexit.register(self.close)
        return await asyncio.shield(self._client)

    async def _hold(self, ready: asyncio.Future[Any], closing: asyncio.Event) -> None:
        """The SDK wants a connection closed by the task that opened it."""
        try:
            async with self._open() as client:
                ready.set_result(client)
                await closing.wait()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if not ready.done():
                command = getattr(self._server, "command", None)  # a URL may hold a secret
                where = f"that {command!r} starts" if command else "at the given address"
                problem = (
                    f"Cannot connect to the MCP server {where}: {type(cause).__name__}: {cause}"
                )
                ready.set_exception(MCPServerError(problem))
        finally:
            closing.set()

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Any]:
        sdk, server = _sdk(), self._server
        async with AsyncExitStack() as stack:
            if self._headers:
                from httpx2 import AsyncClient
                from mcp.client.streamable_http import streamable_http_client

                http = AsyncClient(headers=self._headers, timeout=self._timeout)
                server = streamable_http_client(
                    server, http_client=await stack.enter_async_context(http)
                )
            elif isinstance(server, sdk.StdioServerParameters):
                server = sdk.stdio_client(server, sys.__stderr__)  # a notebook's has no descriptor
            client = sdk.Client(server, read_timeout_seconds=self._timeout)
            yield await stack.enter_async_context(client)

    async def _close(self) -> None:
        self._closing.set()
        if self._client is not None and self._client.cancel():  # it is still connecting
            for holder in self._holders:
                holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)


class _RemoteTool(BaseTool):
    """Takes its arguments as one dict, since a server may name one `config` or `self`."""

    send: Callable[[Driver, dict[str, Any]], Coroutine[Any, Any, Any]]

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (tool_input,), {}

    def _run(self, args: dict[str, Any]) -> Any:
        return drive(self.send(SYNC, args))

    async def _arun(self, args: dict[str, Any]) -> Any:
        return await self.send(async_driver(), args)


async def _on_loop(io: Driver, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    future = asyncio.run_coroutine_threadsafe(work(), background_loop("mcp"))
    return await asyncio.wrap_future(future) if io.is_async else future.result()


def _content(result: Any) -> Any:
    blocks = [_block(part) for part in result.content]
    if not blocks and result.structured_content is not None:
        return json.dumps(result.structured_content)
    if all(block["type"] == "text" for block in blocks):
        return "\n".join(block["text"] for block in blocks)
    return blocks


def _block(part: Any) -> dict[str, Any]:
    if part.type == "image":
        return {"type": "image", "base64": part.data, "mime_type": part.mime_type}
    inner = getattr(part, "resource", part)
    text = getattr(inner, "text", None)
    described = f"[{part.type} {getattr(inner, 'uri', '')}]"
    return {"type": "text", "text": described if text is None else text}


def server_in(given: Any) -> MCPServer | None:
    """`given` as a server, if it is one of ours or the SDK's description of a program."""
    sdk = sys.modules.get("mcp")
    if sdk is not None and isinstance(given, sdk.StdioServerParameters):
        return MCPServer(given)
    return given if isinstance(given, MCPServer) else None


def _sdk() -> Any:
    try:
        import mcp
    except ImportError as error:
        raise ImportError(f"MCP servers need the SDK: {install_command('mcp')}") from error
    return mcp

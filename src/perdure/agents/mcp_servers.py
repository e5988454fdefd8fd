"""The tools of an MCP server, through the official SDK."""

from __future__ import annotations

import asyncio
import atexit
import logging
import sys
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context
from typing import Any, Self, TypeVar

from langchain_core.tools import BaseTool, ToolException

from perdure._io.background import background_loop
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._langchain.model_call.requests import spelled
from perdure._model.extras import install_command
from perdure.agents.mcp_tools import MCPServerError, RemoteTool, content_in
from perdure.agents.permissions import is_listed, names

T = TypeVar("T")

logger = logging.getLogger("perdure.agents")

_MOST_PAGES = 1000  # of a list of tools


class MCPServer:
    """The tools of an MCP server. Make one with `MCPServer.stdio` or `MCPServer.http`.

    Put it in an agent's `tools`. It connects on first use, and again after a lost connection.

    `server` is anything that the SDK's `Client` takes. `prefix` goes before each tool's name.
    A tool needs approval unless the server marks it as read-only or as not destructive. `safe`
    vouches for tools that have no such mark either way, and `destructive` overrules any mark.
    """

    def __init__(
        self,
        server: Any,
        *,
        prefix: str = "",
        destructive: Iterable[str] = (),
        safe: Iterable[str] = (),
        timeout: float = 300.0,
    ) -> None:
        _sdk()
        self._server, self._prefix, self._timeout = server, prefix, timeout
        self._destructive = names("destructive", destructive)
        self._safe = names("safe", safe)
        self._known: tuple[list[Any], list[BaseTool]] | None = None  # as listed, and as tools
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
        """The same objects, for as long as the server lists the same tools."""
        known = self._known
        try:
            listed = await _on_loop(io, self._list)
        except Exception:
            if known is None:
                raise
            # The model hears of the outage if it calls one, and can go on with its other tools.
            logger.exception("An MCP server did not list its tools, so its last list is used.")
            return known[1]
        if known is None or known[0] != listed:
            known = self._known = listed, [self._tool(one) for one in listed]
        return known[1]

    def _tool(self, listed: Any) -> BaseTool:
        name = self._prefix + listed.name
        hints = listed.annotations or _sdk().types.ToolAnnotations()
        own = (name, listed.name)
        listed_safe = hints.destructive_hint is None and any(is_listed(n, self._safe) for n in own)
        harmless = hints.read_only_hint or hints.destructive_hint is False or listed_safe
        overruled = any(is_listed(n, self._destructive) for n in (*own, *map(spelled, own)))
        return RemoteTool(
            name=name,
            description=listed.description or listed.name,
            args_schema={"properties": {}, **listed.input_schema},
            metadata={"destructive": overruled or not harmless},
            repeatable=bool(hints.idempotent_hint or (hints.read_only_hint and not overruled)),
            send=lambda io, args: _on_loop(io, lambda: self._call(listed.name, args)),
        )

    async def _list(self) -> list[Any]:
        try:
            return await self._request(_pages)
        except _lost_connection():  # since it was last used
            return await self._request(_pages)

    async def _call(self, name: str, args: dict[str, Any]) -> Any:
        sdk = _sdk()
        try:
            return content_in(await self._request(lambda client: client.call_tool(name, args)))
        except sdk.SessionNotFoundError as error:
            raise MCPServerError("The MCP server had ended the session.") from error
        except sdk.MCPError as error:
            if error.code in (sdk.types.INVALID_PARAMS, sdk.types.METHOD_NOT_FOUND):
                raise ToolException(error.message) from error
            raise

    async def _request(self, send: Callable[[Any], Awaitable[T]]) -> T:
        client, closing = await self._connected(), self._closing
        try:
            return await send(client)
        except _lost_connection():
            closing.set()  # a call may have taken place, so only the next request reconnects
            raise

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


async def _pages(client: Any) -> list[Any]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor, cache_mode="refresh")
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise MCPServerError(f"The MCP server's list of tools does not end within {_MOST_PAGES} pages.")


def _lost_connection() -> tuple[type[Exception], ...]:
    return _sdk().ConnectionClosedError, _sdk().SessionNotFoundError


async def _on_loop(io: Driver, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    future = asyncio.run_coroutine_threadsafe(work(), background_loop("mcp"))
    return await asyncio.wrap_future(future) if io.is_async else future.result()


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

"""MCP on standard input and output, for the desktop client that has started this process."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from mcp import MCPError, types
from mcp.server.stdio import stdio_server

from perdure.server import wire
from perdure.server.auth import Caller
from perdure.server.errors import Refused
from perdure.server.protocols.mcp.server import Connection, Context, server_for
from perdure.server.routes.common import Access


async def serve(app: FastAPI, worker: AbstractAsyncContextManager[Any]) -> None:
    """Until the input ends. What nodes print goes to standard error meanwhile."""
    # Whoever starts the process can read its database, and so is the operator.
    api = Access(Request({"type": "http", "headers": [], "app": app, "caller": Caller()}))

    async def within_limits(context: Context, call_next: Any) -> Any:
        body, most = msgspec.json.encode(context.params), api.settings.max_body
        try:
            if len(body) > most:
                raise Refused(413, f"The message is larger than the limit of {most:,} bytes.")
            wire.parse(body)
        except Refused as refusal:
            raise MCPError(types.INVALID_REQUEST, refusal.detail) from None
        return await call_next(context)

    server = server_for(api, Connection())
    server.middleware.append(within_limits)  # type: ignore[arg-type]
    async with stdio_server() as (incoming, outgoing), app.router.lifespan_context(app), worker:
        await server.run(incoming, outgoing, server.create_initialization_options())

"""Other clients' protocols, each a translation of the same runs and their stored events."""

from __future__ import annotations

from asyncio import to_thread
from functools import cache
from importlib import import_module
from typing import Any

from fastapi import APIRouter, Request, Response

from perdure._model.extras import install_command
from perdure._project.project import Project
from perdure.server.errors import Refused
from perdure.server.protocols.thread import commands, stream
from perdure.server.routes.common import Api, Id

_mcp, _a2a = APIRouter(include_in_schema=False), APIRouter(include_in_schema=False)


def routers(project: Project) -> list[APIRouter]:
    optional = {"mcp": _mcp, "a2a": _a2a}
    served = (router for name, router in optional.items() if name not in project.disabled)
    return [commands.router, stream.router, *served]


@cache
def _imported(extra: str) -> Any:
    """At its first request, and off the event loop, since each SDK takes a second to import."""
    try:
        return import_module(f"{__name__}.{extra}.http")
    except ModuleNotFoundError as error:
        raise Refused(501, f"{error}. Install it with: {install_command(extra)}") from None


@_mcp.api_route("/mcp", methods=["GET", "POST", "DELETE"])
@_mcp.api_route("/mcp/", methods=["GET", "POST", "DELETE"])
async def mcp_message(request: Request, api: Api) -> Response:
    response: Response = await (await to_thread(_imported, "mcp")).respond(request, api)
    return response


@_a2a.post("/a2a/{assistant_id}")
async def a2a_message(request: Request, api: Api, assistant_id: Id) -> Response:
    http = await to_thread(_imported, "a2a")
    response: Response = await http.respond(request, api, assistant_id)
    return response


@_a2a.get("/a2a/{assistant_id}/.well-known/agent-card.json")
@_a2a.get("/.well-known/agent-card.json")  # with the assistant in its query, as LangGraph has it
async def a2a_card(request: Request, api: Api, assistant_id: Id) -> Response:
    response: Response = await (await to_thread(_imported, "a2a")).card(request, api, assistant_id)
    return response

"""Reads a message within the server's limits, for protocols that word their own errors."""

from __future__ import annotations

from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError

from perdure.server import wire
from perdure.server.errors import Refused
from perdure.server.routes.common import faults_of, json_of, reply

M = TypeVar("M", bound=BaseModel)

_PARSE_ERROR, _INVALID_REQUEST = -32700, -32600


async def json_in(request: Request) -> Any:
    return json_of(request, await request.body(), "application/a2a+json")


def checked(shape: type[M], given: Any) -> M:
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        raise Refused(422, faults_of(error)) from None


def rpc_refusal(refusal: Refused) -> Response:
    """JSON-RPC's error for a message that was not read far enough to know its id."""
    code = _PARSE_ERROR if isinstance(refusal, wire.NoJson) else _INVALID_REQUEST
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": refusal.detail}}
    return reply(error, status=400 if refusal.status == 422 else refusal.status)

"""Reads a message within the server's limits, for protocols that word their own errors."""

from __future__ import annotations

from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from perdure._threads.plain_json import plain
from perdure.server import wire
from perdure.server.errors import Refused
from perdure.server.routes.common import faults_of

M = TypeVar("M", bound=BaseModel)

_PARSE_ERROR, _INVALID_REQUEST = -32700, -32600


async def json_in(request: Request) -> Any:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in ("application/json", "application/a2a+json"):
        raise Refused(415, "Send the body with Content-Type: application/json.")
    return wire.parse(await request.body())


def checked(shape: type[M], given: Any) -> M:
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        raise Refused(422, faults_of(RequestValidationError(error.errors()))) from None


def rpc_refusal(refusal: Refused) -> Response:
    """JSON-RPC's error for a message that was not read far enough to know its id."""
    code = _PARSE_ERROR if isinstance(refusal, wire.NoJson) else _INVALID_REQUEST
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": refusal.detail}}
    return JSONResponse(plain(error), 400 if refusal.status == 422 else refusal.status)

"""What every request passes before a route sees it: Host, Origin, credentials and size."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from typing import Any
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure._threads.plain_json import plain
from perdure.server import wire
from perdure.server.auth import Authenticator
from perdure.server.errors import Refused
from perdure.server.settings import Settings

Public = Callable[[Scope], bool]


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def refusal(error: Refused) -> JSONResponse:
    return JSONResponse({"detail": plain(error.detail)}, error.status, error.headers)


async def refuse(error: Refused, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
    else:
        await refusal(error)(scope, receive, send)


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host)


def _names_in(given: str) -> tuple[str, str]:
    """People also give a host with its port, or paste its URL."""
    host = given.strip().lower().rpartition("://")[2].partition("/")[0]
    return host, _without_port(host)


class Origins:
    """Keeps web pages from driving the server, whether directly or by rebinding a DNS name."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._cors = app, settings.cors
        self._names = {name for given in settings.allowed_hosts for name in _names_in(given)}
        self._checks_host = is_loopback(settings.host) or bool(self._names)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan":
                self._check(Headers(scope=scope))
        except Refused as error:
            await refuse(error, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _without_port(host)
        if self._checks_host and not (is_loopback(name) or name in self._names):
            raise Refused(
                403, f"This server does not answer to {name!r:.100}. See its --allow-host option."
            )
        # An image or a script on another site's page is fetched without an Origin.
        embedded = headers.get("sec-fetch-site") in ("cross-site", "same-site") and (
            headers.get("sec-fetch-dest") != "document"
        )
        if embedded if origin is None else not self._trusts(origin, host):
            raise Refused(
                403,
                f"Pages of {origin or 'other sites':.100} may not call this server. "
                "See its --allow-origin option.",
            )

    def _trusts(self, origin: str, host: str) -> bool:
        listed, pattern = self._cors.get("allow_origins", ()), self._cors.get("allow_origin_regex")
        if "*" in listed or origin in listed or (pattern and re.fullmatch(pattern, origin)):
            return True
        try:
            netloc = urlsplit(origin).netloc.lower()
        except ValueError:
            return False
        return bool(netloc) and (netloc == host or netloc in self._names)


class _Body:
    """It is read only when it is asked for, so a stranger's need not be, and only to the limit."""

    def __init__(self, receive: Receive | None, headers: Headers, most: int) -> None:
        self._more, self._most, self._data = receive, most, BytesIO()
        self._declared = int(n) if (n := headers.get("content-length", "")).isdecimal() else 0

    async def read(self) -> bytes:
        while max(self._declared, self._data.tell()) <= self._most:
            if self._more is None:
                return self._data.getvalue()
            if (message := await self._more())["type"] == "http.disconnect":
                raise Refused(400, "The connection was closed before the body's end.")
            self._data.write(message.get("body", b""))
            if not message.get("more_body"):
                self._more = None
        raise Refused(413, f"The body is larger than the limit of {self._most:,} bytes.")

    async def message(self) -> Message:
        return {"type": "http.request", "body": await self.read()}


class Gate:
    """Puts the `Caller` in the scope, and reads the body if it is within the limit.

    Whatever is not `public` needs credentials, routes that do not exist included.
    """

    def __init__(
        self, app: ASGIApp, settings: Settings, public: Sequence[Public], routes: Sequence[Any]
    ) -> None:
        self._app, self._public, self._routes = app, public, routes
        self._most = settings.max_body
        self._authenticator = Authenticator(settings.api_key, settings.auth, settings.find_user)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        body = _Body(receive if scope["type"] == "http" else None, headers, self._most)
        try:
            if not any(is_public(scope) for is_public in self._public):
                argument = partial(self._argument, scope, body)
                scope["caller"] = await self._authenticator.identify(headers, argument)
            if scope["type"] == "http":
                receive = replaying(await body.read(), receive)
        except Refused as error:
            return await refuse(error, scope, receive, send)
        return await self._app(scope, receive, send)

    async def _argument(self, scope: Scope, body: _Body, name: str) -> Any:
        scope = {**scope, "type": "http", "method": scope.get("method", "GET")}
        scope["path_params"] = self._path_params(scope)
        request = Request(scope, body.message)
        match name:
            case "request":
                return request
            case "headers":
                return dict(scope["headers"])
            case "authorization":
                return request.headers.get("authorization")
            case "query_params":
                return dict(request.query_params)
            case "body":
                return wire.parse(await body.read() or b"{}")
        return scope if name == "scope" else scope[name]

    def _path_params(self, scope: Scope) -> dict[str, str]:
        scope = with_whole_ids(scope)
        for route in self._routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                return {name: unquote(value) for name, value in found["path_params"].items()}
        return {}


def route_of(scope: Scope) -> str:
    """The request's path, without the prefix that the app is mounted under."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def is_for(own: Any, scope: Scope) -> bool:
    """Whether the project has an app of its `own`, with a route for this request."""
    if not own or route_of(scope) == "/openapi.json":  # which every FastAPI app has
        return False
    return any(route.matches(dict(scope))[0] is Match.FULL for route in own.routes)


def with_whole_ids(scope: Scope) -> Scope:
    """Keeps a slash in an id from being taken for the path's own. `routes.common.Id` undoes it."""
    raw = (scope.get("raw_path") or b"").decode("latin-1")
    if "%" not in raw:
        return scope
    parts = (unquote(part).replace("%", "%25").replace("/", "%2F") for part in raw.split("/"))
    return {**scope, "path": "/".join(parts)}


def replaying(body: bytes, receive: Receive) -> Receive:
    waiting = [body]

    async def again() -> Message:
        if waiting:
            return {"type": "http.request", "body": waiting.pop(), "more_body": False}
        return await receive()

    return again

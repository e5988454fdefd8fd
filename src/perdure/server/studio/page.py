"""The page and its bundle. They hold no data, so they need no credentials."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from hashlib import sha256
from importlib.resources import files
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from perdure.server import guard

# With trusted types and no policy, the browser itself refuses to turn any text into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_ASSETS = {
    "studio.js": "text/javascript",
    "studio.css": "text/css",
    "icon.svg": "image/svg+xml",
    "licenses.txt": "text/plain",
}
FILES = {
    "/": ("index.html", "text/html"),
    **{f"/studio/assets/{name}": (name, kind) for name, kind in _ASSETS.items()},
}


def is_asked_for(scope: Scope, own: Any) -> bool:
    """The routes of a project's `own` app come first, and must not lose their guard to the page."""
    return guard.route_of(scope) in FILES and not guard.is_for(own, scope)


def routes() -> list[Route]:
    return [Route(path, _serving(*file), include_in_schema=False) for path, file in FILES.items()]


def _serving(name: str, kind: str) -> Callable[[Request], Coroutine[Any, Any, Response]]:
    content = (files(__package__) / "bundle" / name).read_bytes()
    headers = {**_HEADERS, "ETag": f'"{sha256(content).hexdigest()[:32]}"'}

    async def serve(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=kind)

    return serve

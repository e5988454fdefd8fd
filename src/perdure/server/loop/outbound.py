"""Every HTTP call that a loop makes.

They go straight to a transport, which has no redirects, cookies, proxies or logging of URLs.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx2
from pydantic import SecretStr

from perdure.server.failures import logger
from perdure.server.loop.shapes import Http, Json
from perdure.server.urls import AllowList

MAX_TOOL_BYTES = 2**20
MAX_MODEL_BYTES = 32 * 2**20  # a stream spends some 300 bytes on each token
TOOL_SECONDS = 30.0

# The SDKs add others from the server's environment: its organisation, its tokens, its gateway.
_MODEL_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version", "anthropic-beta")
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")
_ABOUT_ACCESS = (401, 403, 407)
_SAYS_DEFERRED = ("deferred", {"status": "deferred"}, {"deferred": True})


class Blocked(httpx2.TransportError):
    """A call or its answer broke one of this module's rules."""


class Outbound:
    def __init__(self, allowed: AllowList) -> None:
        self.allowed = allowed
        self._transport = httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_connections=None))

    async def send(self, request: httpx2.Request, most: int) -> httpx2.Response:
        """The response, whose body raises once it exceeds `most` bytes."""
        if not self.allowed.allows(str(request.url)):  # as the client has parsed it
            raise Blocked("its URL is not among those of --allow-url")
        request.headers["accept-encoding"] = "identity"  # or few bytes could unpack to many
        response = await self._transport.handle_async_request(request)
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            await response.aclose()
            raise Blocked("its answer is compressed, which was not asked for")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream, most)
        return response

    async def call_tool(self, http: Http, name: str, arguments: Json, key: str) -> str | None:
        """What to tell the model, or None if the tool defers."""
        headers = httpx2.Headers({k: v.strip() for k, v in (http.headers or {}).items()})
        headers.update({"idempotency-key": key, "x-tool-name": name})
        try:
            request = httpx2.Request("POST", http.url, headers=headers, json=arguments)
            async with asyncio.timeout(TOOL_SECONDS):
                response = await self.send(request, MAX_TOOL_BYTES)
                try:
                    await response.aread()
                finally:
                    await response.aclose()
        except TimeoutError:
            return f"Error: the tool did not answer within {TOOL_SECONDS:g} seconds."
        except Blocked as error:
            return f"Error: the tool failed, because {error}."
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:  # its text may quote a header
            return f"Error: the tool could not be reached ({type(error).__name__})."
        status, text = response.status_code, response.content.decode(errors="replace")
        return _error(name, status, text, http) if status >= 400 else _told(status, text)

    async def close(self) -> None:
        await self._transport.aclose()


def _error(name: str, status: int, text: str, http: Http) -> str:
    """Only a refusal of the call itself is meant for the model. The rest may be a traceback."""
    url, text = httpx2.URL(http.url), text[:2000]
    words = (word for value in (http.headers or {}).values() for word in value.split())
    for secret in (*words, url.password, *url.params.values(), *url.query.decode().split("&")):
        text = scrubbed(text, secret)
    if status < 500 and status not in _ABOUT_ACCESS:
        return f"Error: the tool answered HTTP {status}. {text}".strip()
    logger.warning("Tool %r of a loop answered HTTP %d: %r", name, status, text)
    return f"Error: the tool failed with HTTP {status}. Try again, or go on without it."


def _told(status: int, text: str) -> str | None:
    if 300 <= status < 400:
        return f"Error: the tool answered with a redirect (HTTP {status}), which is not followed."
    said = text.strip()
    with suppress(ValueError, RecursionError):
        said = json.loads(text)
    # With other fields it may be data, such as an order whose own status is "deferred".
    accepted = status == 202 and isinstance(said, dict) and said.get("status") == "deferred"
    return None if accepted or said in _SAYS_DEFERRED else text


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, most: int) -> None:
        self._stream, self._most = stream, most

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._most:
                raise Blocked(f"its answer is larger than {self._most:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class Signing(httpx2.AsyncBaseTransport):
    """Adds the request's key last of all, so that no SDK, logger or tracer ever holds it."""

    def __init__(self, outbound: Outbound, provider: str, key: SecretStr) -> None:
        self._outbound, self._provider, self._key = outbound, provider, key

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = {k: v for k, v in request.headers.items() if k in _MODEL_HEADERS}
        if self._provider == "openai":
            headers["authorization"] = f"Bearer {self._key.get_secret_value()}"
        else:
            headers["x-api-key"] = self._key.get_secret_value()
        body = await request.aread()
        signed = httpx2.Request(request.method, request.url, headers=headers, content=body)
        response = await self._outbound.send(signed, MAX_MODEL_BYTES)
        if response.status_code < 300:
            return response
        # Providers quote the key in their refusals, and the SDKs log those.
        try:
            text = (await response.aread())[:4000].decode(errors="replace")
        finally:
            await response.aclose()
        kept = {k: v for k, v in response.headers.items() if k in _RETRY_HEADERS}
        told = "The key was refused." if response.status_code == 401 else scrubbed(text, self._key)
        return httpx2.Response(response.status_code, headers=kept, text=told)


def scrubbed(text: str, key: SecretStr | str) -> str:
    """Without the key, or any 8 characters in a row of it."""
    secret = key if isinstance(key, str) else key.get_secret_value()
    size = min(len(secret), 8)
    if size < 4:  # a stand-in for a server that needs no key, and a part of many words
        return text
    pieces = {secret[at : at + size] for at in range(len(secret) - size + 1)}
    parts: list[str] = []
    shown_from = 0
    for at in (at for at in range(len(text)) if text[at : at + size] in pieces):
        if at > shown_from or not parts:
            parts += [text[shown_from:at], "[key]"]
        shown_from = at + size
    return "".join([*parts, text[shown_from:]])

"""Which URLs the server may call for a client."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_PORTS = {"http": 80, "https": 443}
# What parsers disagree on is refused, and not interpreted.
_PLAIN = re.compile(r"[!-\[\]-~]{1,8192}")
_HOST = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|[0-9a-f:.]+")


class _Place(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str


def _place(url: str) -> _Place | None:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return None
    if not (_PLAIN.fullmatch(url) and parts.scheme in _PORTS and _HOST.fullmatch(host)):
        return None
    segments = re.split(r"[/\\;]", unquote(unquote(parts.path)))
    if "@" in parts.netloc or "." in segments or ".." in segments:
        return None
    port = _PORTS[parts.scheme] if port is None else port
    return _Place(parts.scheme, host, port, parts.path.rstrip("/") + "/")


class AllowList:
    """A URL matches a pattern that has its scheme, host and port, and a prefix of its path.

    Paths match by whole segments. A host such as `*.example.com` stands for its subdomains.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._places = []
        for pattern in self.patterns:
            if (place := _place(pattern)) is None or re.search("[?#]", pattern) or "*" in place[3]:
                raise ValueError(
                    f"--allow-url takes the start of a URL, such as https://example.com/hooks or "
                    f"https://*.example.com, without a user or a query, and not {pattern!r:.200}."
                )
            self._places.append(place)

    def allows(self, url: str) -> bool:
        place = _place(url)
        if place is None or "*" in place.host:
            return False
        return any(_covers(allowed, place) for allowed in self._places)


def _covers(allowed: _Place, place: _Place) -> bool:
    under = allowed.host.startswith("*.") and place.host.endswith(allowed.host[1:])
    return (
        (allowed.scheme, allowed.port) == (place.scheme, place.port)
        and (under or allowed.host == place.host)
        and place.path.startswith(allowed.path)
    )

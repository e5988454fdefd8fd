"""The headers that a project's `http.configurable_headers` hands to its graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from perdure._model.constants import CONF
from perdure.server.wire import Json

# The caller's credentials for this server, and those that LangGraph's clients add by themselves.
_NEVER = ("authorization", "x-api-key", "x-service-key", "x-tenant-id")


def chosen(headers: Mapping[str, str], rules: Mapping[str, Sequence[str]]) -> dict[str, str]:
    def listed(name: str, key: str) -> bool:
        patterns = (*rules.get(key, ()), *rules.get(f"{key}s", ()))
        return any(fnmatchcase(name, pattern.lower()) for pattern in patterns)

    return {
        name: headers[name]
        for name in (headers if rules else ())
        if name not in _NEVER and listed(name, "include") and not listed(name, "exclude")
    }


def added(request: Json, headers: Mapping[str, str]) -> Json:
    """A header wins over the body, since a proxy in front may have vouched for it."""
    if not headers:
        return request
    config = request.get("config") or {}
    return {**request, "config": {**config, CONF: {**(config.get(CONF) or {}), **headers}}}

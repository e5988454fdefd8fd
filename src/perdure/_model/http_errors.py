"""What a server said in refusing a request, read from the error of any HTTP client."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def status_of(error: BaseException) -> int | None:
    """Where the providers' packages, httpx, requests, aiohttp, urllib and boto keep it."""
    response = getattr(error, "response", None)
    found = [getattr(error, "status_code", None), getattr(response, "status_code", None)]
    found += [_boto(error).get("HTTPStatusCode")]
    if hasattr(error, "headers"):
        found += [getattr(error, "status", None)]
    return next((one for one in found if isinstance(one, int) and 100 <= one < 600), None)


def may_pass(error: BaseException, also: int | None = None) -> bool | None:
    """Whether the server would take the same request later. None if the error does not tell.

    `also` is a further status that passes, as 409 does with a provider of models.
    """
    if (said := _header(error, "x-should-retry")) in ("true", "false"):
        return said == "true"
    if getattr(error, "code", None) == "insufficient_quota":  # a 429 that lasts until one pays
        return False
    if (status := status_of(error)) is not None and status >= 300:
        return status in (408, 429, also) or status >= 500
    verdict = getattr(error, "is_retryable", None)  # LangChain's, on the errors of models
    return verdict if isinstance(verdict, bool) else None


def asked_wait(error: BaseException) -> float | None:
    """The seconds that the server asked to be left alone for."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(_header(error, name)) * unit) < math.inf:
                return seconds
    if date := _header(error, "retry-after"):
        from email.utils import parsedate_to_datetime

        with suppress(ValueError, OverflowError):
            return max(parsedate_to_datetime(date).timestamp() - time.time(), 0)
    return None


def _header(error: BaseException, name: str) -> str:
    headers: Any = getattr(getattr(error, "response", None), "headers", None)
    headers = headers or getattr(error, "headers", None) or _boto(error).get("HTTPHeaders")
    pairs = headers.items() if hasattr(headers, "items") else ()
    return next((str(value) for key, value in pairs if str(key).lower() == name), "")


def _boto(error: BaseException) -> Mapping[str, Any]:
    response = getattr(error, "response", None)
    return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}

"""What an operator can choose, and the limits that every request is held to."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from perdure._project.errors import UsageError
from perdure.server.urls import AllowList
from perdure.worker.outcomes import RUN_TIMEOUT

API_KEY = "PERDURE_API_KEY"  # the variable
MAX_DEPTH = 64  # levels of JSON in a request
MAX_VALUES = 1_000_000  # in the JSON of a request, at all levels together
MAX_PAGE = 1000  # items in one answer, and in a list or an object that the API itself reads
MAX_METADATA = 65_536  # bytes of JSON


def api_key() -> str | None:
    if (key := os.environ.get(API_KEY)) is not None and not (key := key.strip()):
        raise UsageError(f"{API_KEY} is empty. Give it a key, or unset it.")
    return key


def run_timeout() -> float:
    """The seconds for which a worker may be on one run."""
    given = os.environ.get(RUN_TIMEOUT) or "86400"
    with suppress(ValueError):
        if 0 < (seconds := float(given)) < math.inf:
            return seconds
    raise UsageError(f"{RUN_TIMEOUT} must be a number of seconds above 0, not {given!r:.60}.")


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)  # whoever has it is the operator
    auth: Any = None  # a `langgraph_sdk.Auth`
    allowed_hosts: Sequence[str] = ()  # names in the Host header, beside loopback's
    allowed_urls: AllowList = field(default_factory=AllowList)  # that the server may call
    cors: Mapping[str, Any] = field(default_factory=dict)  # as Starlette's CORSMiddleware takes it
    app: Any = None  # the project's own routes
    guards_app: bool = True  # whether those need credentials
    # In place of `auth`: from a request to its user, to None for a stranger, or to `auth.OPERATOR`.
    find_user: Callable[[Any], Any] | None = None
    max_body: int = 25 * 2**20  # bytes

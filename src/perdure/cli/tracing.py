"""`PERDURE_TRACING`, for the commands that run graphs."""

import os

from perdure import tracing
from perdure._project.errors import UsageError
from perdure.cli.reports import as_wrong_usage


def enable_if_asked() -> None:
    asked = os.environ.get("PERDURE_TRACING", "").strip().lower()
    if asked in ("", "0", "false", "off"):
        return
    if asked not in ("1", "true", "on", "content"):
        raise UsageError(f"PERDURE_TRACING is on, content or off, and not {asked!r:.40}.")
    with as_wrong_usage(ImportError):
        tracing.enable(content=asked == "content")

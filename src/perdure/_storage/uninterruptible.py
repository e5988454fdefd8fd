"""Changes in memory that an exception from a signal handler cannot leave half made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def complete(change: Callable[..., object], *args: Any) -> None:
    """Call `change`, which must be safe to repeat, and once more if it is interrupted."""
    try:
        change(*args)
    except BaseException:
        change(*args)
        raise

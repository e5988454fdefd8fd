"""The one place from which the engine loads its LangChain side, and only once that is in use."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import ModuleType

from perdure._drive import bridge


def langchain() -> ModuleType:
    from perdure._langchain import bridge as loaded

    return loaded


def notice_langchain() -> None:
    if bridge.installed is None and (
        "langchain_core.callbacks.base" in sys.modules or "langsmith" in sys.modules or _traces()
    ):
        langchain()


@cache  # as LangSmith does
def _traces() -> bool:
    names = (f"LANG{a}_TRACING{b}" for a in ("SMITH", "CHAIN") for b in ("", "_V2"))
    return any(os.environ.get(name) == "true" for name in names)

"""The one place from which the engine loads its LangChain side, and only once that is in use."""

from __future__ import annotations

import sys
from types import ModuleType

from perdure._drive import bridge


def langchain() -> ModuleType:
    from perdure._langchain import bridge as loaded

    return loaded


def notice_langchain() -> None:
    if bridge.installed is None and "langchain_core.runnables.base" in sys.modules:
        langchain()

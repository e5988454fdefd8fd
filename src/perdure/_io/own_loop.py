"""The event loop of a server, or of a worker that has a thread of its own."""

from __future__ import annotations

import asyncio
import selectors
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from perdure._io import baton

T = TypeVar("T")


class _Selector(selectors.DefaultSelector):  # type: ignore[misc, valid-type, unused-ignore]
    """Its loop has the baton whenever it is not waiting."""

    def select(self, timeout: float | None = None) -> Any:
        if timeout != 0 or baton.has_had_its_turn():
            baton.give()
        try:
            return super().select(timeout)
        finally:
            baton.take()


def _new_loop() -> asyncio.AbstractEventLoop:
    """Windows, and an app that has chosen a kind of loop, keep theirs."""
    usual, has_one_lock = asyncio.new_event_loop(), getattr(sys, "_is_gil_enabled", lambda: True)()
    if type(usual) is not asyncio.SelectorEventLoop or not has_one_lock:
        return usual
    usual.close()
    return asyncio.SelectorEventLoop(_Selector())


def run(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`."""
    try:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            return runner.run(main)
    finally:
        asyncio.set_event_loop(None)
        baton.give()

"""Keeps the cycle collector from walking a large state again and again while it is being built."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from perdure._io import forks

T = TypeVar("T")


class _Pause:
    is_on = False

    def end(self) -> None:
        if self.is_on:
            self.is_on = False
            gc.enable()


_pause = _Pause()
forks.register(_pause, in_child=_Pause.end)  # the thread that would end it is not there


def uncollected(build: Callable[..., T], *arguments: Any) -> T:
    """Call `build`, which makes many containers and no garbage, with the collector paused.

    Otherwise they reach its oldest generation at once, and set off walks of the whole heap.
    """
    if not gc.isenabled():
        return build(*arguments)
    try:
        _pause.is_on = True
        gc.disable()
        return build(*arguments)
    finally:  # no Python call, whose entry could be interrupted
        _pause.is_on = False
        gc.enable()

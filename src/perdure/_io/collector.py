"""Keeps the cycle collector from walking the same objects again and again."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from perdure._io import forks

T = TypeVar("T")

_YOUNG = 10_000  # objects, which is more than the runs of one commit make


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


@contextmanager
def serving_for_long() -> Iterator[None]:
    """For a process that is Perdure's own. What it has imported stays, and runs die young."""
    young, *older = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(young and max(young, _YOUNG), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        gc.unfreeze()

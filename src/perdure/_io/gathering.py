"""Serves many tasks with one blocking call, which spares each its trip to another thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from perdure._io import baton

A = TypeVar("A")
B = TypeVar("B")

_MOST = 64  # items in one call


class _Waiting:
    """What one event loop has asked for."""

    def __init__(self) -> None:
        self.asked: list[tuple[Any, asyncio.Future[Any]]] = []
        self.lanes: set[asyncio.Task[Any]] = set()


class Gatherer(Generic[A, B]):
    """`work` gives each item's result or error. Items gather while `lanes` calls are under way."""

    def __init__(self, work: Callable[[list[A]], Sequence[B | Exception]], lanes: int) -> None:
        self._work, self._lanes = work, lanes
        self._by_loop: WeakKeyDictionary[object, _Waiting] = WeakKeyDictionary()

    def ask(self, item: A) -> asyncio.Future[B]:
        """The work is done whatever becomes of its caller."""
        loop = asyncio.get_running_loop()
        if (waiting := self._by_loop.get(loop)) is None:
            waiting = self._by_loop[loop] = _Waiting()
        waiting.asked.append((item, answer := loop.create_future()))
        if len(waiting.asked) == 1 and len(waiting.lanes) < self._lanes:
            waiting.lanes.add(loop.create_task(self._serve(waiting)))
        return answer

    async def _serve(self, waiting: _Waiting) -> None:
        try:
            while some := waiting.asked[:_MOST]:
                del waiting.asked[:_MOST]
                try:
                    items = [item for item, _ in some]
                    outcomes = await asyncio.to_thread(baton.passed_on(self._work), items)
                except Exception as error:
                    outcomes = [error] * len(some)
                for (_, answer), outcome in zip(some, outcomes, strict=True):
                    _settle(answer, outcome)
        finally:
            waiting.lanes.discard(asyncio.current_task())


def _settle(answer: asyncio.Future[Any], outcome: Any) -> None:
    with suppress(asyncio.InvalidStateError):  # its caller has left
        if isinstance(outcome, Exception):
            answer.set_exception(outcome)
        else:
            answer.set_result(outcome)


def outcome_of(call: Callable[..., B], *arguments: Any) -> B | Exception:
    try:
        return call(*arguments)
    except Exception as error:
        return error

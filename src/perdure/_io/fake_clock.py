"""A clock for tests, which stands still until it is moved."""

from __future__ import annotations

import random
import time
from contextvars import Token
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from perdure._io.driver import CLOCK


class FakeClock:
    """A clock for tests, which stands still until `advance` moves it.

    Inside `with FakeClock() as clock`, runs and workers that start there read this clock.

    It decides sleeps, deadlines, budgets and ages. It does not shorten `time.sleep` or retries.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._ns = time.time_ns() if start is None else round(start.timestamp() * 1e6) * 1000
        self._tokens: list[Token[Any]] = []

    def advance(self, by: float | timedelta = 0, /, **units: float) -> None:
        """Move on by seconds, a timedelta, or units as in `advance(days=7)`."""
        span = (by if isinstance(by, timedelta) else timedelta(seconds=by)) + timedelta(**units)
        if span < timedelta(0):
            raise ValueError(f"A clock moves only forward, and not by {span}.")
        self._ns += span // timedelta(microseconds=1) * 1000

    def now(self) -> datetime:
        """Returns the time that the clock stands at, in UTC."""
        return datetime.fromtimestamp(self._ns / 1e9, UTC)

    def time_ns(self) -> int:
        """Returns the time that the clock stands at, in nanoseconds since 1970."""
        return self._ns

    def random(self) -> float:
        """Returns a random number from 0 up to 1. Only the time is faked."""
        return random.SystemRandom().random()

    def __enter__(self) -> Self:
        self._tokens.append(CLOCK.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        CLOCK.reset(self._tokens.pop())

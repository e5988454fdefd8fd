"""What the sync and the async driver have in common."""

from __future__ import annotations

import random
import time
import types
from collections.abc import Callable, Coroutine, Generator, Mapping
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from perdure._model.ports import IO, Clock
from perdure._plan.actions import Action

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
Job = Callable[[T], Coroutine[Any, Any, Any]]


class Group(Protocol):
    """Jobs that run side by side, up to a limit."""

    @property
    def busy(self) -> bool: ...

    def start(self, job: Job[T], item: T) -> None:
        """Run `job(item)`, which must raise nothing."""

    def submit(self, job: Job[T], item: T) -> Any:
        """Run `job(item)`, and return a future of the driver's kind."""

    def ring(self) -> None:
        """Wake `changed`, from any thread."""

    async def changed(self, timeout: float | None) -> None:
        """Wait for a ring, for the last job to end, or for `timeout` seconds."""

    def needs_this_thread(self) -> bool:
        """Whether the jobs can go on only while the current thread is free."""

    def drop_waiting(self) -> None:
        """Start no job that is still waiting for a turn."""

    def cancel(self) -> None:
        """`drop_waiting`, and stop the jobs that can be stopped."""

    async def join(self, io: Driver) -> None: ...


class Driver(IO, Protocol):
    async def call(
        self,
        action: Action,
        context: Context,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        on_thread: Callable[[], None] | None,
    ) -> Any:
        """Run users' code.

        If a sync function has to wait for a thread, `on_thread` is called there first, and may
        raise. With it, the function's result outlasts a cancellation.
        """

    def group(self, limit: int | None) -> Group: ...

    async def wait(self, future: Future[Any]) -> None:
        """Wait until `future` is done, whatever its outcome."""

    async def finish(self, cleanup: Coroutine[Any, Any, None], wait: bool) -> None:
        """Run `cleanup` to its end, even if the caller is cancelled again or does not `wait`."""

    def is_stray_cancel(self, error: BaseException) -> bool:
        """Whether `error` is a CancelledError that no cancellation of this task explains."""


class Stopped(BaseException):
    """Unwinds a run whose caller has gone. Users' `except Exception` must not catch it."""


HAND_OVER = object()


@types.coroutine
def hand_over() -> Generator[object, None, None]:
    """Suspend a streaming run, so that its caller can take the waiting chunks."""
    yield HAND_OVER


class _SystemClock:
    time_ns = staticmethod(time.time_ns)
    # From the system, because users seed the shared generator and a fork copies its state.
    random = staticmethod(random.SystemRandom().random)


CLOCK: ContextVar[Clock] = ContextVar("perdure_clock", default=_SystemClock())  # noqa: B039


def now() -> float:
    """Seconds since 1970."""
    return CLOCK.get().time_ns() / 1e9


def is_real(clock: Clock) -> bool:
    """False for a test's clock, which waiting does not move."""
    return isinstance(clock, _SystemClock)

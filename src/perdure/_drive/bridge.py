"""The engine's side of LangChain: a slot that stays empty until langchain-core is in use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from perdure._drive.run import Run
    from perdure._drive.scope import TaskScope
    from perdure._model.ports import Writer
    from perdure._plan.actions import Action

TRACE = "trace"  # among a thread's settings: where a tracer finds its last run


class Span(Protocol):
    """A graph, node or router while it runs, as callbacks see it."""

    def callbacks(self) -> Any:
        """The callbacks for the Runnables that it calls."""

    async def task(self, scope: TaskScope, input: Any) -> Span: ...

    async def router(self, name: str, input: Any) -> Span: ...

    def prepare(self, action: Action, context: Context) -> Action:
        """What to call for `action` under this span. `context` is that of the call."""

    def follow(self, writer: Writer) -> dict[str, str]:
        """Link to the thread's last run. Returns what the next needs to link to this one."""

    async def resumed(self, run: Run) -> None: ...

    async def paused(self, run: Run, interrupts: Sequence[Any]) -> None: ...

    async def end(self, output: Any) -> None: ...

    async def fail(self, error: BaseException) -> None: ...


class Bridge(Protocol):
    config: ContextVar[Any]  # the config that a Runnable inherits when it is given none

    def merge_callbacks(self, first: Any, second: Any) -> Any: ...

    def on_any_event(self, callbacks: Any, notify: Callable[[], None]) -> Any:
        """`callbacks`, and a handler that calls `notify` whenever a Runnable reports anything."""

    def is_heard(self, run: Run) -> bool:
        """Whether any callback or tracer wants to hear of the run."""

    async def open_span(self, run: Run, input: Any) -> Span: ...


installed: Bridge | None = None


def is_heard(run: Run) -> bool:
    return installed is not None and installed.is_heard(run)

"""Shows a run as it goes: a line for each task that ends, and a spinner for those that run."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Container
from typing import Any, Self

from rich.live import Live
from rich.spinner import Spinner

from perdure._api.graph import AnyGraph
from perdure._threads import inspection
from perdure._threads.data import to_data
from perdure.cli import render
from perdure.cli.terminal import Screen, styled


class Progress:
    def __init__(self, screen: Screen, graph: AnyGraph) -> None:
        self._screen, self._nodes, self._shown = screen, graph._plan.nodes, _worth_showing(graph)
        self._started: dict[str, float] = {}
        self._running: Counter[str] = Counter()
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(
            self._spinner,
            console=screen,
            transient=True,
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        )
        self._spins = screen.can_redraw

    def __enter__(self) -> Self:
        if self._spins:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def hear(self, mode: str, payload: dict[str, Any]) -> None:
        if mode == "updates":
            if "__metadata__" in payload:
                self._end(next(iter(payload)), "done", "", "recorded earlier, so not run")
        elif "input" in payload:
            self._started[payload["id"]] = time.monotonic()
            self._count(payload["name"], 1)
        else:
            took = time.monotonic() - self._started.pop(payload["id"], time.monotonic())
            self._end(payload["name"], *self._outcome(payload), f"{took:.1f}s" * (took >= 0.1))

    def _outcome(self, ended: dict[str, Any]) -> tuple[str, str]:
        if ended["error"] is not None:
            return "error", type(ended["error"]).__name__
        if ended["interrupts"]:
            return "paused", "waits"
        name, result = ended["name"], inspection.result_of(ended["result"].items())
        if self._shown is not None and name in self._nodes and isinstance(result, dict):
            news = {k: v for k, v in to_data(result).items() if k in self._shown and v}
            result = result.get("per_step", {}).get(name, news or None)  # a workflow's own value
        return "done", render.glance(to_data(result))

    def _end(self, name: str, status: str, said: str, note: str) -> None:
        self._count(name, -1)
        notes = [(f"  {part}", "dim") for part in (note, said) if part]
        self._screen.summary(render.mark(status), " ", (name, "bold"), *notes)

    def _count(self, name: str, change: int) -> None:
        # Only nodes: a call that was recorded earlier starts, and is never heard of again.
        if self._spins and name in self._nodes:
            self._running[name] += change
            self._running = +self._running
            names = (f"{name} ({n})" if n > 1 else name for name, n in self._running.items())
            self._spinner.update(text=styled([", ".join(names)]))


def _worth_showing(graph: AnyGraph) -> Container[str] | None:
    """Of an agent's or a workflow's state only the output, since the rest is its bookkeeping."""
    schema = getattr(getattr(graph, "builder", None), "state_schema", None)
    is_ours = getattr(schema, "__module__", "").startswith("perdure.agents.")
    return graph._plan.output.keys if is_ours else None

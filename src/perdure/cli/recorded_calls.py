"""A thread's recorded calls, as lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from perdure._threads.inspection import Data
from perdure.cli import render
from perdure.cli.terminal import Line, lines_of

_PARTS = ("messages", "tools", "parameters", "request", "reply", "result")


def lines(calls: Iterable[Data]) -> Iterator[Line]:
    call = None
    for call in calls:
        title = f"{call['kind'].capitalize()} {call['name']}".strip()
        yield [(title, "bold"), (f"  {', '.join(_facts(call))}", "dim")]
        yield from render.block({part: call[part] for part in _PARTS if call.get(part)})
        if error := call["error"]:
            told = lines_of(f"{error['type']}: {error['message']}")
            yield from ([(f"  {line}", "red")] for line in told)
    if call is None:
        yield ["No calls are recorded. An Agent records, and so does a graph with --record."]


def _facts(call: Data) -> Iterator[str]:
    yield from (f"in {call['node']}", render.local_time(call["at"]), f"{call['seconds']:g} s")
    if used := call.get("usage"):
        yield f"{used['input_tokens']:,} + {used['output_tokens']:,} tokens"
    if call.get("cost") is not None:
        yield f"${call['cost']:.6f}"
    if call["paused"]:
        yield "paused"

"""Translates one run's stored events into the protocol's.

Clients drop what they have seen by its id, and read from the start whenever they reconnect. So the
same stored events always give the same ids, on any replica and after any crash.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from perdure._model import ids
from perdure._model.constants import CONF, INTERRUPT
from perdure._storage.queue.events import Event
from perdure._storage.queue.runs import QueuedRun
from perdure.server.failures import ErrorMask
from perdure.server.protocols.thread.messages import Messages
from perdure.server.wire import Json

Namespace = tuple[str, ...]

_PER_RUN = 2**24  # sequence numbers, which leaves 2**29 runs within JavaScript's integers
_TICKS_AT_1970 = ids.ticks_at(0)


def seq_before(run: QueuedRun) -> int:
    return run.number * _PER_RUN


class Translation:
    def __init__(self, run: QueuedRun, mask: ErrorMask) -> None:
        self._run, self._mask, self._messages = run, mask, Messages()
        self._count, self._time = 0, int(run.created_at * 1000)
        self._answered = [id for id in (run.bound_to or "").split() if ids.is_interrupt_id(id)]
        self._subgraphs: dict[Namespace, None] = {}  # those under way, in order
        self._asked: set[str] = set()
        self._held: Json | None = None
        self._has_checkpoints = self._is_paused = False

    def begin(self, modes: Sequence[str]) -> Iterator[Json]:
        self._has_checkpoints = "checkpoints" in modes
        yield self._lifecycle("running")

    def of(self, event: Event) -> Iterator[Json]:
        data = msgspec.json.decode(self._mask.event(event.mode, event.data))
        ns = tuple(event.ns)
        if event.id == 1 and self._answered:
            yield self._event("input.answered", (), {"interrupt_ids": self._answered})
        if event.mode == "checkpoints":
            yield from self._checkpoint(ns, data)
            return
        yield from self._release()
        yield from self._enter(ns)
        match event.mode:
            case "values":
                yield from self._values(ns, data)
            case "updates":
                yield from self._updates(ns, data)
            case "messages":
                node = data[1].get("langgraph_node")
                for one in self._messages.of(*data):
                    yield self._event("messages", ns, one, node=node)
            case "custom":
                is_named = isinstance(data, dict) and data.keys() == {"name", "payload"}
                yield self._event("custom", ns, data if is_named else {"payload": data})
            case "tools" | "tasks":
                yield self._event(event.mode, ns, data)

    def last_values(self, run: QueuedRun, values: Any) -> Iterator[Json]:
        """For a run that streamed none."""
        self._time = max(self._time, int(run.updated_at * 1000))
        yield self._event("values", (), values, "values")

    def end(
        self, run: QueuedRun | None, error: Json | None, asked: Iterable[Json]
    ) -> Iterator[Json]:
        """`run` is None if it was rolled back. `asked` has its questions, whatever it streamed."""
        yield from self._release()
        self._time = max(self._time, int((run or self._run).updated_at * 1000))
        yield from self._questions((), asked)
        more: Json = {}
        if error is not None:
            status, more = "failed", {"error": (self._mask.record(error) or {})["message"]}
            if error.get("refusal"):  # clients then show the questions again
                answered = self._answered
                more |= {"reason": "refused", "interrupt_ids": answered, "pending_ids": answered}
        elif run is None or run.status != "success" or self._is_paused:
            status = "interrupted"
        else:
            status = "completed"
        yield from self._leave(self._subgraphs, status)
        self._count = _PER_RUN  # also when the events before it have expired
        yield self._lifecycle(status, **more)

    def _checkpoint(self, ns: Namespace, data: Json) -> Iterator[Json]:
        id, about = data["config"][CONF]["checkpoint_id"], data["metadata"]
        # Clients skip events that are older than the checkpoint which they have loaded.
        self._time = max(self._time, (ids.ticks_of(id) - _TICKS_AT_1970) // 10_000)
        told = {"id": id, "step": about.get("step"), "source": about.get("source")}
        if data["parent_config"]:
            told["parent_id"] = data["parent_config"][CONF]["checkpoint_id"]
        yield from self._enter(ns)
        yield self._event("checkpoints", ns, told)
        yield from self._release()
        if ns and not data["next"]:
            yield from self._leave([ns], "completed")

    def _values(self, ns: Namespace, data: Any) -> Iterator[Json]:
        if isinstance(data, dict) and INTERRUPT in data:
            yield from self._questions(ns, data.pop(INTERRUPT))
            if data:  # an entrypoint has no state to show
                yield self._event("values", ns, data)
            return
        beneath = [one for one in self._subgraphs if one != ns and one[: len(ns)] == ns]
        yield from self._leave(beneath, "completed")
        if self._has_checkpoints and not ns:  # clients want it after its checkpoint
            self._held = {"values": data}
        else:
            yield self._event("values", ns, data)

    def _release(self) -> Iterator[Json]:
        if self._held is not None:
            held, self._held = self._held, None
            yield self._event("values", (), held["values"])

    def _updates(self, ns: Namespace, data: Json) -> Iterator[Json]:
        for node, update in data.items():
            if node == INTERRUPT:
                self._is_paused = True  # a breakpoint asks nothing
                yield from self._questions(ns, update)
            elif node != "__metadata__":
                for values in update if isinstance(update, list) else [update]:
                    told = {"node": node, "values": {} if values is None else values}
                    yield self._event("updates", ns, told)

    def _questions(self, ns: Namespace, asked: Iterable[Json]) -> Iterator[Json]:
        """Each once, where it was asked. The graphs around that repeat it."""
        for one in asked:
            if one["id"] not in self._asked:
                self._asked.add(one["id"])
                self._is_paused = True
                told = {"interrupt_id": one["id"], "payload": one["value"]}
                yield self._event("input.requested", ns, told, f"input||{one['id']}")

    def _enter(self, ns: Namespace) -> Iterator[Json]:
        for inner in (ns[:depth] for depth in range(1, len(ns) + 1)):
            if inner not in self._subgraphs:
                self._subgraphs[inner] = None
                name, _, call = inner[-1].partition(":")
                told = {"event": "started", "graph_name": name, "trigger_call_id": call}
                yield self._event("lifecycle", inner, {**told, "namespace": inner})

    def _leave(self, subgraphs: Iterable[Namespace], status: str) -> Iterator[Json]:
        for ns in reversed(list(subgraphs)):
            del self._subgraphs[ns]
            told = {"event": status, "graph_name": ns[-1].partition(":")[0]}
            yield self._event("lifecycle", ns, told)

    def _lifecycle(self, status: str, **more: Any) -> Json:
        told = {"event": status, "graph_name": self._run.graph_id, **more}
        return self._event("lifecycle", (), told, f"lc||{status}")

    def _event(self, method: str, ns: Namespace, data: Any, name: str = "", **more: Any) -> Json:
        """Clients read the run's id from an event's id that begins with "synth:"."""
        run, self._count = self._run, self._count + 1
        return {
            "type": "event",
            "event_id": f"synth:{run.run_id}:{name}" if name else f"{run.run_id}:{self._count}",
            "seq": seq_before(run) + min(self._count, _PER_RUN - 1),
            "method": method,
            "params": {"namespace": ns, "timestamp": self._time, "data": data, **more},
        }

"""One run on the server: what to ask for, and what its events mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import messages_from_dict

from perdure._drive.scope import TaskScope
from perdure._langchain.remote import translation
from perdure._langchain.remote.translation import Json, RemoteException
from perdure._model import namespaces
from perdure._model.constants import INTERRUPT


class Call:
    """Made in a node, it passes events on to the streams that asked for subgraphs."""

    def __init__(
        self,
        scope: TaskScope | None,
        stream_mode: str | Sequence[str] = (),
        subgraphs: bool = False,
        version: str = "v1",
    ) -> None:
        fanout = scope and scope.run.fanout
        self._outlets = [one for one in fanout.buffers if one.subgraphs] if fanout else []
        self._prefix = namespaces.segments(scope.ns) if scope else ()
        self._with_mode, self._subgraphs = not isinstance(stream_mode, str), subgraphs
        self._wanted = [stream_mode] if isinstance(stream_mode, str) else list(stream_mode)
        self._version = version
        self._values: Any = None
        self._asked: dict[str, Json] = {}

    def options(self) -> Json:
        modes = {"values", *self._wanted}.union(*(buffer.modes for buffer in self._outlets))
        names = sorted({"messages-tuple" if mode == "messages" else mode for mode in modes})
        return {"stream_mode": names, "stream_subgraphs": self._subgraphs or bool(self._outlets)}

    def take(self, event: str, data: Any) -> Iterator[Any]:
        """The chunks that an event makes for the caller."""
        mode, *path = event.split("|")
        if mode == "error":
            raise RemoteException(data)
        if mode == "values" and not path:
            self._note(data)
        ns = tuple(path)
        payload = tuple(data) if mode == "messages" else translation.with_interrupts(data)
        for buffer in self._outlets:
            if mode in buffer.modes:
                buffer.put(((*self._prefix, *ns), mode, _as_local(mode, payload)))
        named = mode in self._wanted or (mode == "messages" and "messages-tuple" in self._wanted)
        if named and (self._subgraphs or not ns):
            yield self._shaped(ns, mode, payload)

    def _note(self, values: Any) -> None:
        if isinstance(values, dict) and INTERRUPT in values:
            self._asked |= {one["id"]: one for one in values[INTERRUPT]}
            values = {key: value for key, value in values.items() if key != INTERRUPT}
        self._values = values

    def _shaped(self, ns: tuple[str, ...], mode: str, payload: Any) -> Any:
        if self._version == "v2":
            part = {"type": mode, "ns": ns, "data": payload}
            if mode == "values" and isinstance(payload, dict):
                part["data"] = {key: value for key, value in payload.items() if key != INTERRUPT}
                part["interrupts"] = payload.get(INTERRUPT, ())
            return part
        if self._subgraphs:
            return (ns, mode, payload) if self._with_mode else (ns, payload)
        return (mode, payload) if self._with_mode else payload

    def output(self) -> Any:
        """As plain data, and as joining the run would give it."""
        if not self._asked:
            return self._values
        values = self._values if isinstance(self._values, dict) else {}
        return {**values, INTERRUPT: list(self._asked.values())}


def _as_local(mode: str, payload: Any) -> Any:
    if mode != "messages":
        return payload
    message, metadata = payload
    return messages_from_dict([{"type": message["type"], "data": message}])[0], metadata

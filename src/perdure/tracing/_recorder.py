"""Starts and ends spans: the one place that decides what counts as an error."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from perdure._io.driver import Stopped
from perdure._model.errors import GraphBubbleUp, GraphInterrupt, ParentCommand


class Recorder(NamedTuple):
    tracer: Tracer
    content: bool

    def start(
        self,
        name: str,
        attributes: Mapping[str, Any],
        parent: Span | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """Without a `parent`, it goes under the current span."""
        context = None if parent is None else trace.set_span_in_context(parent)
        return self.tracer.start_span(valid(name), context, kind, known(attributes))

    def end(self, span: Span, error: BaseException | None = None, status: str = "done") -> None:
        if error is not None and (status := _status_of(error)) == "error":
            kind = type(error)
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            span.set_attribute("error.type", name)
            span.set_status(StatusCode.ERROR)
            if self.content:  # an error's text often quotes the data that caused it
                span.record_exception(error)
        span.set_attribute("perdure.status", status)
        span.end()


def _status_of(error: BaseException) -> str:
    if isinstance(error, GraphInterrupt):
        return "paused"
    if isinstance(error, ParentCommand):
        return "done"
    stops = (GraphBubbleUp, Stopped, CancelledError, GeneratorExit, KeyboardInterrupt)
    return "stopped" if isinstance(error, stops) else "error"


def known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: valid(value) for key, value in attributes.items() if value is not None}


def valid(value: Any) -> Any:
    """OTLP takes only well-formed UTF-8, and a lone surrogate would cost a batch of spans."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value

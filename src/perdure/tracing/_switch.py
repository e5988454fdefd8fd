"""Puts tracing between the engine and its LangChain side, so that it costs nothing until then."""

from __future__ import annotations

import os
import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from perdure import __version__, tracing
from perdure._api import hook
from perdure._drive import bridge
from perdure._drive.run import Run
from perdure.tracing._graphs import open_run
from perdure.tracing._recorder import Recorder

_choosing = threading.Lock()


def turn_on(provider: trace.TracerProvider | None, content: bool) -> None:
    hook.langchain()
    tracing.disable()
    assert bridge.installed is not None
    bridge.installed = _Traced(bridge.installed, provider, content)


class _Traced:
    def __init__(
        self, untraced: bridge.Bridge, provider: trace.TracerProvider | None, content: bool
    ) -> None:
        self.untraced, self.config = untraced, untraced.config
        self._provider, self._content = provider, content
        self._recorder: Recorder | None = None

    def merge_callbacks(self, first: Any, second: Any) -> Any:
        return self.untraced.merge_callbacks(first, second)

    def on_any_event(self, callbacks: Any, notify: Any) -> Any:
        return self.untraced.on_any_event(callbacks, notify)

    def is_heard(self, run: Run) -> bool:
        return True

    async def open_span(self, run: Run, input: Any) -> bridge.Span:
        if self._recorder is None:  # only now, so that the application may set a provider first
            tracer = (self._provider or _global_provider()).get_tracer("perdure", __version__)
            self._recorder = Recorder(tracer, self._content)
        return open_run(self._recorder, await self.untraced.open_span(run, input), run)


def _global_provider() -> trace.TracerProvider:
    with _choosing:
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            attributes = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
            named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in attributes
            resource = Resource.create({} if named else {"service.name": "perdure"})
            provider = TracerProvider(resource=resource)
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            trace.set_tracer_provider(provider)
    return trace.get_tracer_provider()

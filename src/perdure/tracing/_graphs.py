"""The spans of runs and nodes. Each wraps the span that LangChain's callbacks are told of."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any

from langchain_core.tracers.context import register_configure_hook
from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure._drive import bridge
from perdure._drive.run import Run
from perdure._drive.scope import TaskScope, running_scope
from perdure._model.constants import CONF
from perdure._model.errors import StorageError
from perdure._model.ports import Writer
from perdure._plan.actions import Action
from perdure.tracing._calls import Calls
from perdure.tracing._recorder import Recorder

_W3C = TraceContextTextMapPropagator()


def open_run(recorder: Recorder, inner: bridge.Span, run: Run) -> _RunSpan:
    name = run.config.get("run_name") or run.setup.name
    attributes = {
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.workflow.name": name,
        "gen_ai.conversation.id": _thread_of(run),
        "perdure.run.id": str(run.run_id) if run.run_id else None,
        "perdure.graph.version": run.plan.version,
    }
    return _RunSpan(recorder, inner, recorder.start(f"invoke_workflow {name}", attributes), run)


def _thread_of(run: Run) -> str | None:
    thread_id = run.root.config[CONF].get("thread_id")
    return None if thread_id is None else str(thread_id)


class _Span:
    """As it stands, that of a router: its calls go under its node, and it records nothing."""

    def __init__(
        self, recorder: Recorder, inner: bridge.Span, span: trace.Span, calls: Calls | None = None
    ) -> None:
        self._recorder, self._inner, self._span, self.calls = recorder, inner, span, calls
        self.listener = getattr(inner, "listener", None)

    def callbacks(self) -> Any:
        return self._inner.callbacks()

    async def task(self, scope: TaskScope, input: Any) -> bridge.Span:
        inner, thread_id = await self._inner.task(scope, input), _thread_of(scope.run)
        attributes = {
            "gen_ai.conversation.id": thread_id,
            "perdure.node": scope.node.name,
            "perdure.step": scope.step.checkpoint.step + 1,
            "perdure.task.id": scope.id,
            "perdure.attempt": scope.attempt.number,
        }
        name = f"{'task' if scope.parent else 'node'} {scope.node.name}"
        span = self._recorder.start(name, attributes, self._span)
        return _NodeSpan(self._recorder, inner, span, Calls(self._recorder, thread_id))

    async def router(self, name: str, input: Any) -> bridge.Span:
        return _Span(self._recorder, await self._inner.router(name, input), self._span, self.calls)

    def prepare(self, action: Action, context: Context) -> Action:
        # The context is the call's own, so nothing has to be detached.
        context.run(lambda: otel_context.attach(trace.set_span_in_context(self._span)))
        return self._inner.prepare(action, context)

    def follow(self, writer: Writer) -> dict[str, str]:
        return {}

    async def resumed(self, run: Run) -> None:
        await self._inner.resumed(run)

    async def paused(self, run: Run, interrupts: Sequence[Any]) -> None:
        await self._inner.paused(run, interrupts)

    async def end(self, output: Any) -> None:
        self._finish(None)
        await self._inner.end(output)

    async def fail(self, error: BaseException) -> None:
        self._finish(error)
        await self._inner.fail(error)

    def _finish(self, error: BaseException | None) -> None:
        pass


class _NodeSpan(_Span):
    def _finish(self, error: BaseException | None) -> None:
        assert self.calls is not None
        self.calls.close()
        self._recorder.end(self._span, error)


class _RunSpan(_Span):
    def __init__(self, recorder: Recorder, inner: bridge.Span, span: trace.Span, run: Run) -> None:
        super().__init__(recorder, inner, span)
        self._run, self._status = run, "done"

    def follow(self, writer: Writer) -> dict[str, str]:
        with suppress(StorageError):  # a link is not worth a run
            stored = writer.stored_settings().get(bridge.TRACE) or {}
            before = trace.get_current_span(_W3C.extract(stored)).get_span_context()
            if before.is_valid:
                self._span.add_link(before, {"perdure.status": writer.thread.status})
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(self._span))
        return carrier

    async def paused(self, run: Run, interrupts: Sequence[Any]) -> None:
        self._status = "paused"
        self._span.set_attribute("perdure.interrupt.ids", [asked.id for asked in interrupts])
        await super().paused(run, interrupts)

    def _finish(self, error: BaseException | None) -> None:
        run = self._run
        # A worker that reached for a thread and did not get it has made no run.
        missed = run.options.started_by_worker and not (run.journal and run.journal.claimed)
        if error is None or not missed:
            self._recorder.end(self._span, error, self._status)


class _CallsHook:
    """Looks like the context variable that LangChain asks for a handler on each call."""

    def get(self) -> Calls | None:
        scope = running_scope()
        while scope is not None and scope.span is None:  # an effect has no span of its own
            scope = scope.parent
        return getattr(scope.span, "calls", None) if scope else None


_HOOK: Any = _CallsHook()
register_configure_hook(_HOOK, inheritable=False)

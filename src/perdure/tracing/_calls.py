"""The spans of the model and tool calls that one node makes, heard through LangChain."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from perdure.tracing import _genai as genai
from perdure.tracing._recorder import Recorder, known


class Calls(BaseCallbackHandler):
    run_inline = True  # in the caller's context, which holds the current span
    ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, recorder: Recorder, thread_id: str | None) -> None:
        self._recorder, self._shared = recorder, {"gen_ai.conversation.id": thread_id}
        self._open: dict[UUID, tuple[Span, Callable[[], None] | None]] = {}

    def close(self) -> None:
        """End the calls that were cancelled, of which LangChain says nothing."""
        for run_id in list(self._open):
            self._end(run_id, status="stopped")

    def _end(self, run_id: UUID, error: BaseException | None = None, status: str = "done") -> None:
        span, leave = self._open.pop(run_id, (None, None))
        if leave is not None:
            leave()
        if span is not None:
            self._recorder.end(span, error, status)

    def _recording(self, run_id: UUID) -> Span | None:
        span = self._open.get(run_id, (None,))[0]
        return span if span is not None and span.is_recording() else None

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **given: Any
    ) -> None:
        self._ask("chat", messages[0], run_id, given)

    def on_llm_start(
        self, serialized: Any, prompts: list[str], *, run_id: UUID, **given: Any
    ) -> None:
        self._ask("text_completion", [HumanMessage(prompts[0])], run_id, given)

    def _ask(
        self, operation: str, messages: list[BaseMessage], run_id: UUID, given: Mapping[str, Any]
    ) -> None:
        request = genai.request(given.get("metadata") or {}, given.get("invocation_params") or {})
        name = f"{operation} {request['gen_ai.request.model'] or ''}".rstrip()
        attributes = {"gen_ai.operation.name": operation, **request, **self._shared}
        span = self._recorder.start(name, attributes, kind=SpanKind.CLIENT)
        self._open[run_id] = (span, None)
        if self._recorder.content and span.is_recording():
            span.set_attribute("gen_ai.input.messages", genai.input_messages(messages))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **given: Any) -> None:
        if span := self._recording(run_id):
            span.set_attributes(known(genai.response(response)))
            if self._recorder.content:
                span.set_attribute("gen_ai.output.messages", genai.output_messages(response))
        self._end(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **given: Any) -> None:
        self._end(run_id, error)

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **given: Any
    ) -> None:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": serialized.get("name"),
            "gen_ai.tool.type": "function",
            "gen_ai.tool.description": serialized.get("description"),
            "gen_ai.tool.call.id": given.get("tool_call_id"),
        }
        span = self._recorder.start(
            f"execute_tool {serialized.get('name')}", attributes | self._shared
        )
        self._open[run_id] = (span, _enter(span))
        if self._recorder.content and span.is_recording():
            arguments = input_str if given.get("inputs") is None else given["inputs"]
            span.set_attribute("gen_ai.tool.call.arguments", genai.as_json(arguments))

    def on_tool_end(self, output: Any, *, run_id: UUID, **given: Any) -> None:
        is_reply = isinstance(output, ToolMessage)
        failed = is_reply and output.status == "error"  # the tool handled its own exception
        if span := self._recording(run_id):
            if failed:
                span.set_attribute("error.type", "tool_error")
                span.set_status(StatusCode.ERROR)
            if self._recorder.content and (is_reply or isinstance(output, str | dict | list)):
                result = genai.as_json(output.content if is_reply else output)
                span.set_attribute("gen_ai.tool.call.result", result)
        self._end(run_id, status="error" if failed else "done")

    on_tool_error = on_llm_error


def _enter(span: Span) -> Callable[[], None]:
    """Make `span` current, and return the function that undoes it.

    LangChain may report a call's end from another asyncio task, where the caller's context
    variable cannot be reset. So the value of that variable is changed back in place.
    """
    before, current = otel_context.get_current(), trace.set_span_in_context(span)
    otel_context.attach(current)

    def leave() -> None:
        dict.clear(current)
        dict.update(current, before)

    return leave

"""Records the calls of LangChain's models and tools, as its callbacks tell of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks

from perdure._drive import outside
from perdure._drive.scope import TaskScope
from perdure._langchain.model_call.watcher import Chunks, Watcher
from perdure._model.crossings import TEAMWORK, Crossing
from perdure._model.fingerprints import plain
from perdure._model.records import ModelCall
from perdure._model.secrets import without_secrets

# How a request travels, as opposed to what it asks.
_TRANSPORT = ("header", "stream", "timeout", "retries", "url", "client", "proxy", "query")
_OF_FAKES = ("responses", "replies")


def model_crossing(messages: Sequence[BaseMessage], given: Mapping[str, Any]) -> Crossing:
    """`given` is what `on_chat_model_start` gets."""
    parameters, about = dict(given.get("invocation_params") or {}), given.get("metadata") or {}
    tools = [_tool(one) for one in parameters.pop("tools", None) or ()]
    asked = {
        key: value
        for key, value in parameters.items()
        if value is not None
        and key not in _OF_FAKES
        and not any(word in key for word in _TRANSPORT)
    }
    schemas = {key: plain(asked.pop(key)) for key in list(asked) if "format" in key}
    request = without_secrets(plain(asked)) | schemas
    return Crossing(
        "model", about.get("ls_model_name") or "", request, messages=messages, tools=tools
    )


def _tool(tool: Any) -> Any:
    """A function's parameter may be named "password", and a remote tool may have one."""
    if isinstance(tool, dict) and tool.keys() & {"function", "parameters", "input_schema"}:
        return tool
    data = without_secrets(plain(tool))
    return {k: v for k, v in data.items() if k != "headers"} if isinstance(data, dict) else data


def tool_crossing(name: str, given: Any, marks: Mapping[str, Any] | None) -> Crossing | None:
    """`given` is the tool's input, without what is injected. None for a part of an architecture."""
    if marks and marks.get(TEAMWORK):
        return None
    arguments = given if isinstance(given, dict) else {"input": given}
    is_destructive = bool(marks and marks.get("destructive"))
    return Crossing("tool", name, outside.as_request(arguments), arguments, is_destructive)


class RecordingWatcher(Watcher):
    """Also keeps the calls that have begun, for a stand-in to answer."""

    ignore_agent = False

    def __init__(self, scope: TaskScope) -> None:
        super().__init__(scope)
        self.open: dict[UUID, outside.OpenCall] = {}
        self._cut_off: dict[UUID, tuple[Chunks, ModelCall | None]] = {}

    def _ended(self, run_id: UUID) -> outside.OpenCall | None:
        call = self.open.pop(run_id, None)
        return call if self._scope.run.setup.records else None

    def _crossing(self, messages: list[BaseMessage], given: Mapping[str, Any]) -> Crossing:
        return model_crossing([*messages], given)

    def begin(self, run_id: UUID, crossing: Crossing) -> None:
        super().begin(run_id, crossing)
        self.open[run_id] = outside.OpenCall(self._scope, crossing)

    def _replied(self, run_id: UUID, choices: Sequence[Any], used: ModelCall | None) -> None:
        if call := self._ended(run_id):
            call.end([*map(_without_headers, choices)], used)

    def _failed(
        self, run_id: UUID, error: BaseException, used: ModelCall | None, chunks: Chunks
    ) -> None:
        if not isinstance(error, Exception):  # by the task's code, or with the whole task
            self._cut_off[run_id] = (chunks, used)
        elif call := self._ended(run_id):
            call.fail(error, used)

    def note_given_up(self) -> None:
        for run_id, call in list(self.open.items()):
            streaming = self._calls.get(run_id)
            chunks, used = self._cut_off.pop(run_id, (streaming.chunks if streaming else (), None))
            if self._ended(run_id):
                heard = [add_ai_message_chunks(*chunks)] if chunks else []
                call.give_up([*map(_without_headers, heard)], used)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **given: Any) -> None:
        inputs = input_str if given.get("inputs") is None else given["inputs"]
        crossing = tool_crossing(serialized["name"], inputs, given.get("metadata"))
        if crossing is not None and self._scope.run.setup.records:
            self.open[run_id] = outside.OpenCall(self._scope, crossing)

    def on_tool_end(self, output: Any, *, run_id: UUID, **given: Any) -> None:
        if call := self._ended(run_id):
            call.end(output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **given: Any) -> None:
        if call := self._ended(run_id):
            call.fail(error)


def _without_headers(reply: Any) -> Any:
    if "headers" not in getattr(reply, "response_metadata", ()):
        return reply
    about = {key: value for key, value in reply.response_metadata.items() if key != "headers"}
    return reply.model_copy(update={"response_metadata": about})

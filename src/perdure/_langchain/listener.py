"""The stream modes "messages" and "tools": what one task's models and tools report."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult

from perdure._drive.ownership import copied
from perdure._drive.run import Run
from perdure._drive.scope import Attempt
from perdure._drive.stream_buffers import StreamBuffer
from perdure._model import namespaces
from perdure._model.constants import TAG_NOSTREAM
from perdure._model.control import Command, Overwrite
from perdure._model.errors import GraphBubbleUp
from perdure._plan.schema import is_record

T = TypeVar("T")


class Listener(BaseCallbackHandler):
    run_inline = True

    def __init__(self, run: Run, attempt: Attempt, buffers: Sequence[StreamBuffer]) -> None:
        self.run, self.attempt = run, attempt  # not the task's scope, which would make a cycle
        self.buffers = buffers
        self._readers = [buffer for buffer in buffers if "messages" in buffer.modes]
        self._models: dict[UUID, dict[str, Any]] = {}  # the metadata of each running model
        self._tools: dict[UUID, str] = {}  # the call id of each running tool

    def _put(self, buffers: Sequence[StreamBuffer], mode: str, payload: Any) -> None:
        run = self.run
        for buffer in buffers:
            if mode in buffer.modes:
                buffer.put((namespaces.segments(run.ns), mode, payload))
        if run.fanout is not None:
            run.fanout.throttle()

    # Messages

    def say(self, message: BaseMessage, metadata: dict[str, Any], once: bool = False) -> None:
        if message.id is None:
            message.id = str(uuid4())
        buffers = [o for o in self._readers if not once or message.id not in o.seen_messages]
        for buffer in buffers:
            buffer.seen_messages.add(message.id)
        self._put(buffers, "messages", (copied(self.run, message), metadata))

    def note_input(self, input: Any) -> None:
        """What a node was given is no news when it returns it."""
        for buffer in self._readers:
            buffer.seen_messages.update(m.id for m in _messages_in(input) if m.id is not None)

    def note_output(self, output: Any, metadata: dict[str, Any]) -> None:
        if self.attempt.relays:
            self.note_input(output)
        elif self._readers:
            for message in _messages_in(output):
                self.say(message, metadata, once=True)

    def on_chat_model_start(self, *_: Any, run_id: UUID, **given: Any) -> None:
        tags = [tag for tag in given.get("tags") or () if not tag.startswith("seq:step")]
        if TAG_NOSTREAM not in tags:
            metadata = given.get("metadata") or {}
            self._models[run_id] = {**metadata, "tags": tags} if tags else metadata

    def on_llm_new_token(self, *_: Any, run_id: UUID, chunk: Any = None, **given: Any) -> None:
        if run_id in self._models and isinstance(chunk, ChatGenerationChunk):
            self.say(chunk.message, self._models[run_id])

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **given: Any) -> None:
        metadata = self._models.pop(run_id, None)
        first = next((one for choices in response.generations for one in choices), None)
        if metadata is not None and isinstance(first, ChatGeneration):
            self.say(first.message, metadata, once=True)  # unless it has streamed

    def on_llm_error(self, *_: Any, run_id: UUID, **given: Any) -> None:
        self._models.pop(run_id, None)

    # Having these two is what makes a model stream under a plain `invoke`.

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    # Tools

    def on_tool_start(
        self, serialized: dict[str, Any], *_: Any, run_id: UUID, **given: Any
    ) -> None:
        if TAG_NOSTREAM not in (given.get("tags") or ()):
            id = self._tools[run_id] = given.get("tool_call_id") or str(run_id)
            name = (serialized or {}).get("name") or given.get("name") or ""
            input = {} if given.get("inputs") is None else {"input": given["inputs"]}
            self._tool_event("tool-started", id, tool_name=name, **input)

    def on_tool_end(self, output: Any, *, run_id: UUID, **given: Any) -> None:
        if id := self._tools.pop(run_id, None):
            self._tool_event("tool-finished", id, output=output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **given: Any) -> None:
        if (id := self._tools.pop(run_id, None)) and not isinstance(error, GraphBubbleUp):
            self._tool_event("tool-error", id, message=str(error))

    def _tool_event(self, event: str, id: str, **fields: Any) -> None:
        told = copied(self.run, {"event": event, "tool_call_id": id, **fields})
        self._put(self.buffers, "tools", told)


def _messages_in(value: Any, in_state: bool = False) -> Iterator[BaseMessage]:
    """The messages that a state or an update is, or holds directly under a key."""
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, Overwrite):
        yield from _messages_in(value.value, in_state)
    elif isinstance(value, list | tuple):
        mixed = not in_state and any(isinstance(item, Command) for item in value)
        for item in value:
            if isinstance(item, BaseMessage):
                yield item
            elif mixed:
                yield from _messages_in(item)
    elif isinstance(value, Command):
        yield from _messages_in(value.update, in_state)
    elif not in_state:
        for field in _fields(value):
            yield from _messages_in(field, in_state=True)


def _fields(state: Any) -> list[Any]:
    if isinstance(state, Mapping):
        return list(state.values())
    if not is_record(type(state)):
        return []
    names = getattr(state, "__dataclass_fields__", None) or type(state).model_fields
    return [getattr(state, name, None) for name in names]

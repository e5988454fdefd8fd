"""Conversations as state: `add_messages`, and what builds on it."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Annotated, Any, Literal, overload

from langchain_core.messages import (
    AnyMessage,
    BaseMessage,
    BaseMessageChunk,
    MessageLikeRepresentation,
    RemoveMessage,
    convert_to_messages,
    convert_to_openai_messages,
)
from typing_extensions import TypedDict

from perdure._api.builder import StateGraph
from perdure._api.hook import with_message_ids
from perdure._drive.scope import current_scope
from perdure._langchain.model_call.tool_calls import from_chunks
from perdure._model.channels import BinaryOperatorAggregate
from perdure._model.constants import MISSING
from perdure._model.control import overwritten
from perdure._model.deprecation import deprecated

Messages = list[MessageLikeRepresentation] | MessageLikeRepresentation
"""What `add_messages` takes: a message or a list, as objects, dicts, (role, text) pairs or text."""
Format = Literal["langchain-openai"] | None

REMOVE_ALL_MESSAGES = "__remove_all__"
"""As the id of a `RemoveMessage`, it makes `add_messages` drop all earlier messages."""

_id_of = attrgetter("id")


@overload
def add_messages(left: Any, right: Any, *, format: Format = None) -> list[Any]: ...
@overload
def add_messages(*, format: Format = None) -> Callable[[Any, Any], list[Any]]: ...
def add_messages(left: Any = None, right: Any = None, *, format: Format = None) -> Any:
    """Append `right` to `left`. A message with a known id replaces the earlier one in its place.

    `RemoveMessage(id)` deletes one, and `RemoveMessage(REMOVE_ALL_MESSAGES)` all before it.
    Messages without an id are given one. Called with `format` alone, returns such a reducer.
    """
    if left is None and right is None:
        return _marked(partial(add_messages, format=format))
    if left is None or right is None:
        raise ValueError(
            "Must specify non-null arguments for both 'left' and 'right'. "
            "To add no messages, return an empty list or leave the key out."
        )
    if format not in (None, "langchain-openai"):
        raise ValueError(f"Unrecognized format={format!r}. Expected 'langchain-openai' or None.")
    merged = _merge(*_identified(left), *_identified(right))
    return convert_to_messages(convert_to_openai_messages(merged)) if format else merged


def _identified(given: Any) -> tuple[list[BaseMessage], list[str]]:
    """Whole messages, and the id of each."""
    messages = given if isinstance(given, list) else [given]
    if not all(map(_is_whole, set(map(type, messages)))):
        messages = [from_chunks(m) for m in convert_to_messages(messages)]
    if not all(ids := list(map(_id_of, messages))):
        with_message_ids(messages, convert=False)
        ids = list(map(_id_of, messages))
    return messages, ids


@lru_cache(maxsize=256)
def _is_whole(kind: type) -> bool:
    return issubclass(kind, BaseMessage) and not issubclass(kind, BaseMessageChunk)


def _merge(
    old: list[BaseMessage], old_ids: list[str], new: list[BaseMessage], new_ids: list[str]
) -> list[BaseMessage]:
    removals = [n for n, message in enumerate(new) if isinstance(message, RemoveMessage)]
    if clears := [n for n in removals if new_ids[n] == REMOVE_ALL_MESSAGES]:
        return new[clears[-1] + 1 :]
    if not removals and len(ids := set(new_ids)) == len(new) and ids.isdisjoint(old_ids):
        return [*old, *new]
    merged, places = list(old), {message.id: n for n, message in enumerate(old)}
    for message in new:
        if message.id in places:
            merged[places[message.id]] = message
        elif isinstance(message, RemoveMessage):
            raise ValueError(
                f"Attempting to delete a message with an ID that doesn't exist ({message.id!r})."
            )
        else:
            places[message.id] = len(merged)
            merged.append(message)
    removed = {message.id for message in merged if isinstance(message, RemoveMessage)}
    return [message for message in merged if message.id not in removed]


def _stamp(write: Any, convert: bool) -> Any:
    """Give ids before a write is stored, so that every replay of it has the same ones."""
    if (imposed := overwritten(write)) is MISSING and convert and write is not None:
        return list(_identified(write)[0])
    with_message_ids(write if imposed is MISSING else imposed, convert=False)
    return write


def _marked(reducer: Any) -> Any:
    reducer._is_pure, reducer._stamp = True, _stamp
    return reducer


_marked(add_messages)


class MessagesState(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]
    """The conversation. An update adds its messages, or replaces those with the same ids."""


class TranscriptChannel(BinaryOperatorAggregate[list[Any]]):
    """`add_messages` as a channel. Every key is stored as deltas, so it needs nothing more."""

    _only_reduces = True

    def __init__(self, typ: Any, *, search_text: Any = None) -> None:
        super().__init__(typ, add_messages)


class MessageGraph(StateGraph):
    """A graph whose whole state is a list of messages."""

    def __init__(self) -> None:
        deprecated("MessageGraph", "StateGraph(MessagesState)")
        schema: Any = Annotated[list[AnyMessage], add_messages]
        super().__init__(schema)


def push_message(message: Any, *, state_key: str | None = "messages") -> BaseMessage:
    """Stream a message now, and add it to the state when the node ends."""
    scope, (message,) = current_scope("push_message()"), convert_to_messages([message])
    if message.id is None:
        raise ValueError("Message ID is required: give the message an `id`.")
    if (listener := getattr(scope.span, "listener", None)) is not None:
        listener.say(message, scope.metadata())
    if state_key:
        scope.send([(state_key, message)])
    return message  # type: ignore[no-any-return]

"""The state of an agent's graph."""

from collections.abc import Mapping
from typing import Annotated, Any

from langchain_core.messages import AnyMessage, BaseMessage, HumanMessage, convert_to_messages
from typing_extensions import TypedDict

from perdure._drive.scope import running_scope
from perdure._langchain.messages import add_messages

USAGE_KEY = "model_usage"


def add_usage(total: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    # Rounded, so that the order in which parallel calls end makes no difference.
    return {key: round(total.get(key, 0) + more.get(key, 0), 10) for key in sorted({*total, *more})}


def charge(usage: Mapping[str, Any]) -> None:
    """Add to the usage of the agent whose step or tool is running, if there is one."""
    if usage and (scope := running_scope()) is not None:
        scope.send([(USAGE_KEY, dict(usage))])


def messages_of(prompt: Any) -> list[BaseMessage]:
    parts = prompt if isinstance(prompt, list) else [prompt]
    if parts and all(map(_is_block, parts)):
        return [HumanMessage(parts)]
    if not parts or not all(
        isinstance(part, str | tuple | list | dict | BaseMessage) for part in parts
    ):
        raise TypeError(
            "A prompt is text, a message, or a list of messages or of content blocks, "
            f"not {prompt!r:.100}."
        )
    # Copies, since a message is given its id in place and a second with that id replaces it.
    return [message.model_copy() for message in convert_to_messages(parts)]


def _is_block(part: Any) -> bool:
    """Such as `{"type": "image", "url": ...}`. A message has `content`, or is serialized."""
    return isinstance(part, dict) and "type" in part and part.keys().isdisjoint(("content", "lc"))


class AgentInput(TypedDict, total=False):
    prompt: Any  # added after `messages`
    messages: Annotated[list[AnyMessage], add_messages]
    """The conversation. An update adds its messages, or replaces those with the same ids."""
    run_options: dict[str, Any] | None


class AgentOutput(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    """The conversation. An update adds its messages, or replaces those with the same ids."""
    output: str
    parsed: Any  # as JSON data
    stop_reason: str | None


class AgentState(AgentInput, AgentOutput, total=False):
    run_context: dict[str, Any]  # this run's options, and its id
    model_usage: Annotated[dict[str, Any], add_usage]
    notes: dict[str, Any]  # the architecture's, for one run
    kept: dict[str, Any]  # the same, for the whole session

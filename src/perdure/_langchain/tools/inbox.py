"""A conventional shape for questions about tool calls, which inbox interfaces understand."""

from typing import Any, Literal

from typing_extensions import TypedDict


class HumanInterruptConfig(TypedDict):
    """Which kinds of answer are allowed."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


class ActionRequest(TypedDict):
    """The action that a person is asked about, with its arguments."""

    action: str
    args: dict[str, Any]


class HumanInterrupt(TypedDict):
    """The value to pass to `interrupt()`."""

    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    """The answer. `args` is the text of a "response", or the changed request of an "edit"."""

    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None

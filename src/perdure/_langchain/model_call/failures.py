"""What the error of a model call means."""

from __future__ import annotations

import re
from typing import Any

from langchain_core.messages import AIMessage

from perdure._model import http_errors

_BROKEN = ("Connection", "Timeout", "TransportError", "Overloaded")  # in the names of errors
_EMPTY_STREAM = (
    "No generation chunks were returned",
    "No generations found in stream.",
    "No data received from Ollama stream.",
)
# LangChain knows the first party's words. These are those of vLLM, llama.cpp, Bedrock and others.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|input token count", re.I
)
_ENDINGS = {"LengthFinishReasonError": "length", "ContentFilterFinishReasonError": "content_filter"}


class BrokenStreamError(ConnectionError):
    """A stream ended without the ending that its provider always sends."""


class SilentModelError(TimeoutError):
    """A model has sent nothing for too long."""

    def __str__(self) -> str:
        return f"The model sent nothing for {self.args[0]:g} seconds."


def is_transient(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if is_overflow(error):
        return False
    if (verdict := http_errors.may_pass(error, also=409)) is not None:
        return verdict
    # An error that comes inside a stream has the status of the stream.
    if getattr(error, "status_code", None) == 200 or str(error) in _EMPTY_STREAM:
        return True
    return any(word in kind.__name__ for kind in type(error).__mro__ for word in _BROKEN)


def is_overflow(error: Exception) -> bool:
    """Whether the request was more than the model can read."""
    names = [kind.__name__ for kind in type(error).__mro__]  # langchain-core 1.2 lacks the class
    if "ContextOverflowError" in names or http_errors.status_of(error) == 413:
        return True
    return is_bad_request(error) and bool(_TOO_LONG.search(str(error)))


def is_bad_request(error: Exception) -> bool:
    return http_errors.status_of(error) in (400, 422)


def reply_in(error: BaseException) -> AIMessage | None:
    """Asked for a format, OpenAI's client raises in place of a reply that is not whole."""
    if (ending := _ENDINGS.get(type(error).__name__)) is None:
        return None
    about: dict[str, Any] = {"finish_reason": ending}
    if (completion := getattr(error, "completion", None)) is None:
        return AIMessage("", response_metadata=about)
    about["model_name"] = completion.model
    if used := completion.usage:
        about["token_usage"] = used.model_dump(include={"prompt_tokens", "completion_tokens"})
    return AIMessage(completion.choices[0].message.content or "", response_metadata=about)

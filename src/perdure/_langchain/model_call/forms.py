"""What an OpenAI model sends beside messages. It is kept while its settings stay the same."""

from __future__ import annotations

import json
import weakref
from collections import deque
from typing import Any, NamedTuple

from langchain_core.messages import SystemMessage

from perdure._langchain.model_call import rehearsal
from perdure._model.crossings import Crossing
from perdure._model.hints import signature_of

_NOT_OF_THE_BODY = frozenset(("extra_headers", "extra_query", "timeout"))
_OURS = frozenset(("messages", "stream"))  # which `extra_body` must leave alone
_DATA = (str, int, float, type(None), dict, list, tuple, set)
_MOST_FORMS = 16  # of one model, which differ in their tools or settings


class Form(NamedTuple):
    """A request without its messages."""

    body: dict[str, Any]
    system_role: str
    crossing: Crossing


_forms: dict[int, deque[tuple[Any, Form | None]]] = {}  # by the id of a model, with its settings


def form_of(chat: Any, options: dict[str, Any], streams: bool) -> Form | None:
    if (known := _forms.get(id(chat))) is None:
        known = _forms[id(chat)] = deque(maxlen=_MOST_FORMS)
        weakref.finalize(chat, _forms.pop, id(chat), None)
    settings = [streams, options, chat.model_fields_set, vars(chat)]
    for earlier, form in tuple(known):
        if earlier == settings:
            return form
    form = _rehearsed(chat, options, streams)
    known.appendleft((_detached(settings), form))
    return form


def _rehearsed(chat: Any, options: dict[str, Any], streams: bool) -> Form | None:
    """None if it takes more than to post JSON data, or if LangChain will have an error to raise."""
    from openai.resources.chat import Completions

    try:
        arguments, crossing, _ = rehearsal.asked(chat, options, streams, [SystemMessage("")])
        signature_of(Completions.create).bind(None, **arguments)
        body, tools = json.loads(json.dumps([arguments, crossing.tools], allow_nan=False))
        (system,), extra = body.pop("messages"), body.pop("extra_body", None) or {}
    except Exception:
        return None
    if bool(body.get("stream")) != streams or _NOT_OF_THE_BODY & {*body} or _OURS & {*extra}:
        return None
    return Form(body | extra, system["role"], crossing._replace(messages=(), tools=tools))


class _AnyObject:
    """Equals all but data. A client or a handler is no part of a form, and may hold its model."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return not isinstance(other, _DATA)


def _detached(value: Any) -> Any:
    """A copy to compare with, which no edit in place reaches."""
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        kind = list if isinstance(value, list) else tuple if isinstance(value, tuple) else set
        return kind(map(_detached, value))
    return value if isinstance(value, _DATA) else _AnyObject()

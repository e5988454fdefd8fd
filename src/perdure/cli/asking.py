"""Puts a paused run's questions to the person at the terminal."""

from __future__ import annotations

from typing import Any

from perdure._core import access
from perdure._model.constants import MISSING
from perdure._model.control import Command
from perdure._project import json_text
from perdure._project.errors import UsageError
from perdure.cli import advice
from perdure.cli.terminal import read_reply, stderr

_TEXT_HINT = "Answer in plain text. An empty line leaves it open."
_YES_HINT = "Type yes or no. An empty line leaves it open."
_JSON_HINT = (
    'Answer in JSON: true for yes, false for no, "text in quotes", 42 or {...}. '
    "An empty line leaves it open."
)
_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_OUTCOME_HINT = (
    "Type `done` and its result in JSON if it took place, or `retry` to call it again. "
    "An empty line leaves it open."
)


def next_input(thread: dict[str, Any], user: str | None) -> Any:
    """What to go on with, or MISSING to leave the thread paused."""
    screen, owner = stderr(), thread["owner"]
    is_guest = not access.is_theirs(user, owner)
    if not thread["waits"]:
        if is_guest:
            return MISSING
        screen.say(f"At a breakpoint. Next: {', '.join(thread['next']) or 'the end'}.")
        return None if confirm("Continue?") else MISSING
    answers = {}
    for wait in thread["waits"]:
        theirs = user in wait["allowed"] if wait["allowed"] else not is_guest
        if wait["kind"] in advice.ANSWERED and theirs and not wait["over"]:
            screen.lines(advice.wait({**wait, "since": None}, None))
            asked = (
                _answer(wait["response_schema"] or {}) if wait["kind"] == "answer" else _outcome()
            )
            if asked is not MISSING:
                answers[wait["id"]] = asked
    return Command(resume=answers) if answers else MISSING


def _outcome() -> Any:
    stderr().say((_OUTCOME_HINT, "dim"))
    while typed := read_reply("> "):
        word, _, result = typed.partition(" ")
        if typed.lower() == "retry":
            return {"retry": True}
        if word.lower() != "done":
            stderr().error(_OUTCOME_HINT)
            continue
        try:
            return {"result": json_text.parse(result or "null", "The result")}
        except UsageError as error:
            stderr().error(str(error))
    return MISSING


def confirm(question: str) -> bool:
    while (reply := read_reply(f"{question} [y/N] ").lower()) not in ("y", "yes", "n", "no", ""):
        stderr().say("Type y or n.")
    return reply.startswith("y")


def _answer(schema: dict[str, Any]) -> Any:
    options = [one for one in schema.get("anyOf", [schema]) if one != {"type": "null"}]
    if options and all(map(_is_text, options)):
        hint, read = _TEXT_HINT, _as_text
    elif [one.get("type") for one in options] == ["boolean"]:
        hint, read = _YES_HINT, _as_yes_or_no
    else:
        hint, read = _JSON_HINT, _as_json
    stderr().say((hint, "dim"))
    while typed := read_reply("> "):
        try:
            return read(typed)
        except UsageError as error:
            stderr().error(str(error))
    return MISSING


def _is_text(schema: dict[str, Any]) -> bool:
    choices = schema.get("enum", [None])
    return schema.get("type") == "string" or all(isinstance(one, str) for one in choices)


def _as_text(typed: str) -> Any:
    return json_text.parse(typed, "The answer") if typed.startswith('"') else typed


def _as_yes_or_no(typed: str) -> Any:
    if typed.lower() not in _YES_OR_NO:
        raise UsageError("Nothing was sent. Type yes or no.")
    return _YES_OR_NO[typed.lower()]


def _as_json(typed: str) -> Any:
    """Bare words are never sent as text: to `if interrupt(...)`, "no" would be a yes."""
    try:
        return json_text.parse(typed, "The answer")
    except UsageError:
        if typed[0] in '{["':
            raise
        raise UsageError(
            'Nothing was sent. Type true for yes or false for no, or put "text in quotes".'
        ) from None

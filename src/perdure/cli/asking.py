"""Puts a paused run's questions to the person at the terminal."""

from __future__ import annotations

from typing import Any

from perdure._model.constants import MISSING
from perdure._model.control import Command
from perdure.cli import advice, json_input
from perdure.cli.exits import UsageError
from perdure.cli.terminal import read_reply, stderr

_HINT = "Answer in JSON (true, false, 42, {...}) or in plain text. An empty line leaves it open."
_OUTCOME_HINT = (
    "Type `done` and its result in JSON if it took place, or `retry` to call it again. "
    "An empty line leaves it open."
)


def next_input(thread: dict[str, Any], user: str | None) -> Any:
    """What to go on with, or MISSING to leave the thread paused."""
    screen, owner = stderr(), thread["owner"]
    is_guest = None not in (user, owner) and user != owner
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
            return {"result": json_input.parse(result or "null", "The result")}
        except UsageError as error:
            stderr().error(str(error))
    return MISSING


def confirm(question: str) -> bool:
    while (reply := read_reply(f"{question} [y/N] ").lower()) not in ("y", "yes", "n", "no", ""):
        stderr().say("Type y or n.")
    return reply.startswith("y")


def _answer(schema: dict[str, Any]) -> Any:
    stderr().say((_HINT, "dim"))
    while typed := read_reply("> "):
        if schema.get("type") == "string" and not typed.startswith('"'):
            return typed
        try:
            return json_input.parse(typed, "The answer")
        except UsageError as error:
            # As text, Python's False would be true.
            if typed in ("True", "False", "None"):
                stderr().error("JSON spells these true, false and null. For text, add quotes.")
            elif typed[0] in '{["':
                stderr().error(str(error))
            else:
                return typed
    return MISSING

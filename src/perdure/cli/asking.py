"""Puts a paused run's questions to the person at the terminal."""

from __future__ import annotations

from typing import Any

from perdure._model.constants import MISSING
from perdure._model.control import Command
from perdure.cli import json_input, render
from perdure.cli.exits import UsageError
from perdure.cli.terminal import read_reply, stderr

_HINT = "Answer in JSON (true, false, 42, {...}) or in plain text. An empty line leaves it open."


def next_input(interrupts: list[dict[str, Any]], waiting: list[str]) -> Any:
    """What to go on with, or MISSING to leave the thread paused."""
    screen = stderr()
    if not interrupts:
        screen.say(f"At a breakpoint. Next: {', '.join(waiting) or 'the end'}.")
        return None if confirm("Continue?") else MISSING
    answers = {}
    for asked in interrupts:
        screen.lines(render.questions([asked]))
        screen.say((_HINT, "dim"))
        if (answer := _answer(asked["response_schema"] or {})) is not MISSING:
            answers[asked["id"]] = answer
    return Command(resume=answers) if answers else MISSING


def confirm(question: str) -> bool:
    while (reply := read_reply(f"{question} [y/N] ").lower()) not in ("y", "yes", "n", "no", ""):
        stderr().say("Type y or n.")
    return reply.startswith("y")


def _answer(schema: dict[str, Any]) -> Any:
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

"""Joins the Commands that leave a graph in one step into the one that its caller receives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from perdure._model.channels import takes_one_write
from perdure._model.control import Command
from perdure._model.errors import InvalidUpdateError, ParentCommand
from perdure._model.records import Write
from perdure._plan.plan import Plan


def joined(commands: Sequence[Command[Any]]) -> Command[Any]:
    """One Command with every target and update, in order.

    Only the receiving graph knows its reducers, so several updates travel as a list of Commands.
    """
    if len(commands) == 1:
        return commands[0]
    parts = [part for command in commands for part in parts_of(command) or _own_part(command)]
    goto = [target for command in commands for target in listed(command.goto)]
    update = parts if len(parts) > 1 else parts[0].update if parts else None
    return Command(graph=commands[0].graph, update=update, goto=goto)


def raised_together(raised: Sequence[ParentCommand]) -> Exception:
    """What to raise for tasks that have all handed off."""
    commands = [error.args[0] for error in raised]
    if len({command.graph for command in commands}) > 1:
        return InvalidUpdateError(
            "Tasks that ran side by side sent Commands to different graphs: "
            f"{', '.join(repr(command.graph) for command in commands)}. A step can hand over "
            "to only one, so address them all to the same graph."
        )
    return raised[0] if len(raised) == 1 else ParentCommand(joined(commands))


def parts_of(command: Command[Any]) -> list[Command[Any]]:
    """The updates that `joined` put into `command`, or none for any other Command."""
    update = command.update
    is_joined = type(update) is list and all(isinstance(part, Command) for part in update)
    return update if is_joined else []


def _own_part(command: Command[Any]) -> list[Command[Any]]:
    return [] if command.update is None else [Command(update=command.update)]


def listed(goto: Any) -> Iterable[Any]:
    return goto if isinstance(goto, (list, tuple, set, frozenset)) else (goto,)


def last_wins(plan: Plan, writes: Sequence[Write]) -> list[Write]:
    """`writes` with only the last one to each key that cannot combine several."""
    last = {key: position for position, (key, _) in enumerate(writes)}
    return [
        write
        for position, write in enumerate(writes)
        if position == last[write[0]] or _combines(plan, write[0])
    ]


def _combines(plan: Plan, key: str) -> bool:
    channel = plan.channels.get(key)
    return key in plan.reducers or (channel is not None and not takes_one_write(channel))

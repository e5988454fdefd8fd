"""Turns a turn of a stored thread into a case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

from perdure._model.constants import ANONYMOUS, END, MISSING, ROOT
from perdure._model.errors import unknown_thread
from perdure._model.records import Saved
from perdure._storage.log import NO_GRAPH, RowLog
from perdure._threads import diagnosis, inspection
from perdure._threads.plain_json import plain
from perdure.evals._cases import Case, CaseError
from perdure.evals._reading import opened

# What agents and workflows keep for themselves.
_BOOKKEEPING = ("run_options", "run_context", "model_usage", "notes", "kept", "prompt")


def case_from_thread(db: Any, thread_id: str, *, turn: int = -1) -> Case:
    """A case, as JSON data, that repeats one turn of a thread. `turn` is an index, from 0 or -1.

    Its inputs are the turn's, with the conversation before it. Its outputs are the state that the
    turn ended in, and it has none if the turn did not end. `db` is a saver, a path or a URL.
    """
    with opened(db) as saver:
        log = saver._log
        if (row := log.tables.thread(thread_id)) is None:
            raise unknown_thread(thread_id)
        turns, context = _turns(log, thread_id), diagnosis.stored(log, row.context)
    if type(turn) is not int or not -len(turns) <= turn < len(turns):
        raise CaseError(f"Thread {thread_id!r} has no turn {turn!r}: it has {len(turns)} stored.")
    steps = turns[turn]
    start, end = steps[0].checkpoint, steps[-1]
    is_ours = "run_context" in end.checkpoint.values
    case = {
        "inputs": _inputs(start.frontier.input, start.values, is_ours),
        "outputs": None if inspection.tasks_due(end) else _outputs(end.checkpoint.values, is_ours),
        "answers": _answers(steps) or None,
        "context": context,
        "user_id": None if row.owner == ANONYMOUS else row.owner,
        "metadata": {"thread_id": thread_id, "turn": turn % len(turns)},
    }
    return cast(Case, {key: plain(value) for key, value in case.items() if value is not None})


def _turns(log: RowLog, thread_id: str) -> list[list[Saved]]:
    """The steps of each turn that is stored from its start, oldest first."""
    turns: list[list[Saved]] = []
    for step in reversed([*_branch(log, thread_id)]):
        if step.checkpoint.frontier.input is not MISSING:
            turns.append([])
        if turns:
            turns[-1].append(step)
    return turns


def _branch(log: RowLog, thread_id: str) -> Iterator[Saved]:
    """The current one, newest first. A fork takes the place of the step that it was made from."""
    later = None
    for entry in inspection.entries(log, thread_id, graph=NO_GRAPH):
        if later is None or entry.id == later.parent:
            step = entry.read()
            if later is None or later.source != "fork":
                yield step
            later = step.checkpoint


def _inputs(given: Any, before: Mapping[str, Any], is_ours: bool) -> Any:
    """A trial starts from an empty state, so it is given the state that earlier turns left."""
    if ROOT in before or END in before or not isinstance(fields := _fields(given), Mapping):
        return given
    inputs = {**({} if is_ours else before), **fields}
    if "messages" in {**before, **fields}:
        said = fields.get("messages", [])
        said = said if isinstance(said, list) else [said]
        inputs["messages"] = _chat([*before.get("messages", ()), *said])
    return {key: value for key, value in inputs.items() if not (is_ours and key == "run_options")}


def _fields(given: Any) -> Any:
    return given if isinstance(given, Mapping) else plain(given)


def _outputs(values: Mapping[str, Any], is_ours: bool) -> Any:
    if bare := next((key for key in (ROOT, END) if key in values), None):
        return values[bare]
    shown = {key: value for key, value in values.items() if not (is_ours and key in _BOOKKEEPING)}
    return shown | ({"messages": _chat(shown["messages"])} if "messages" in shown else {})


def _chat(messages: Any) -> Any:
    """In OpenAI's form, which a person can edit, and which graphs and evaluators both read."""
    from langchain_core.messages import BaseMessage, convert_to_openai_messages

    if not isinstance(messages, list):
        return messages
    return [convert_to_openai_messages(m) if isinstance(m, BaseMessage) else m for m in messages]


def _answers(steps: list[Saved]) -> list[Any]:
    """Of several for one question, the last counts."""
    receipts = (one for step in steps for r in step.records.values() for one in r.receipts)
    given = {one.interrupt_id: one for one in receipts if one.source in ("resume", "signal")}
    return [one.answer for one in sorted(given.values(), key=lambda one: one.at)]

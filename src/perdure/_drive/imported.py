"""Goes on with a step that LangGraph began, and `perdure import` brought here.

LangGraph stores no name for a child task, derives interrupt ids in its own way, and runs tool
calls inside their node. The importer leaves a record under the key `IMPORTED`. In any step, its
`goto` lists the keys of the children, which have no name in them. In the root's, its `questions`
give LangGraph's id for each "task id/position", or for `UNPLACED`.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Final

from perdure._drive.scope import TaskScope
from perdure._model.records import NOTHING, TaskRecord, child_key

IMPORTED: Final = "|imported"
UNPLACED: Final = "?"  # asked in a subgraph that keeps no checkpoints


def key_of_child(parent: TaskScope, position: int) -> str | None:
    record = (parent.step.records or NOTHING).get(IMPORTED)
    if record is None:
        return None
    key = child_key(_as_langgraph_ran(parent).key, position, "")
    return key if key in record.goto else None


def id_of_question(scope: TaskScope, position: int | str, value: Any) -> str | None:
    record = (scope.root.step.records or NOTHING).get(IMPORTED)
    if record is None:
        return None
    asker = _as_langgraph_ran(scope)
    for question in record.questions:
        if question.address == f"{asker.id}/{position}":
            return question.interrupt.id
    if asker.role.slot and asker.parent is not None:
        _pass_offer(scope, position, value, record, (f"{asker.parent.id}/", UNPLACED))
    elif scope.run.journal is None:
        _pass_offer(scope, position, value, record, (UNPLACED,))
    return None


def _as_langgraph_ran(scope: TaskScope) -> TaskScope:
    """A node's only tool call was the node itself."""
    parent = scope.parent
    return parent if scope.role.slot and parent and parent.attempt.counters.children == 1 else scope


def _pass_offer(
    scope: TaskScope, position: int | str, value: Any, record: TaskRecord, places: tuple[str, ...]
) -> None:
    """Where the asker is not known, the answer goes to the first call that asks the same."""
    root = scope.root
    ids = {q.interrupt.id for q in record.questions if q.address.startswith(places)}
    with root.questions.lock:
        offers = root.run.state.offers or {}
        for question in root.task.record.questions if root.task.record else ():
            with suppress(ValueError):  # an array has no truth value
                asked = question.interrupt
                if asked.id in ids and question.address in offers and asked.value == value:
                    offers[f"{scope.address}#{position}"] = offers.pop(question.address)
                    return

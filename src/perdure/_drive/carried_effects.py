"""What a subgraph did before an edit made it start over: its effects, signals and sleeps.

Their records carry an `Origin`, and the edit copies them into the step that it makes. Each is
taken over by one call at the same address, so that a loop finds them round by round.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from perdure._drive.scope import TaskScope
from perdure._model.constants import RETURN
from perdure._model.ids import ticks_of
from perdure._model.records import Answer, Origin, Question, TaskRecord, leftover_key
from perdure._model.same_call import StoredArguments


def host_of(scope: TaskScope) -> TaskScope:
    """A subgraph without checkpoints keeps what must last with the task that called it."""
    while scope.run.journal is None and scope.run.caller is not None:
        scope = scope.run.caller
    return scope


def key_at_host(scope: TaskScope) -> str:
    return scope.key if host_of(scope) is scope else scope.id


def origin_of(scope: TaskScope, address: str, id: str, number: int = 0) -> Origin | None:
    """None in the root graph, whose records an edit finds by their keys."""
    if scope.run.caller is None:
        return None
    unsaved = takewhile(lambda one: one.run.journal is None, (scope, *_callers(scope)))
    steps = [one.step.checkpoint.step for one in unsaved]
    return Origin(address, id, [ticks_of(host_of(scope).step.checkpoint.id), *steps[::-1], number])


def take_over(
    scope: TaskScope, new: TaskRecord, arguments: StoredArguments | None = None
) -> TaskRecord | None:
    """The earliest leftover of the call that `new` is about to record, as that call's own."""
    if new.origin is None:
        return None
    adopted_by = new.origin.id
    for caller in _callers(scope):
        task, journal, records = caller.top.task, caller.run.journal, caller.step.records
        if (
            journal is None
            or records is None
            or task.record is None
            or not task.record.id_checkpoint
        ):
            continue
        with caller.questions.lock:
            free = [
                (old.adopted_by is None, old.origin.order, key)
                for key, old in records.items()
                if old.origin is not None
                and key == leftover_key(task.key, old.origin.id)
                and old.adopted_by in (None, adopted_by)
                and (old.name, old.origin.address) == (new.name, new.origin.address)
                and (arguments.match(old) if arguments else old.effect is None)
            ]
            if free:
                key = min(free)[-1]
                old = records[key] = replace(records[key], adopted_by=adopted_by)
                journal.record(caller.step.checkpoint, key, old)
                return replace(old, id_checkpoint=None, adopted_by=None)
    return None


def note_wait(scope: TaskScope, question: Question, answer: Answer) -> None:
    """Record a wait that time or a signal has ended."""
    writes = [(RETURN, answer.answer)] if answer.source == "signal" else []
    _keep(scope, question, replace(_wait(scope, question), writes=writes))


def ended_wait(scope: TaskScope, question: Question) -> TaskRecord | None:
    """The leftover of this wait. It has a result if a signal ended it, and none if time did."""
    if (old := take_over(scope, _wait(scope, question))) is not None:
        _keep(scope, question, old)
    return old


def _wait(scope: TaskScope, question: Question) -> TaskRecord:
    name = "sleep" if question.signal is None else f"wait_for({question.signal})"
    return TaskRecord(name, True, origin=origin_of(scope, question.address, question.interrupt.id))


def _keep(scope: TaskScope, question: Question, record: TaskRecord) -> None:
    host = host_of(scope)
    if record.origin is not None and host.run.journal is not None:
        key = f"{key_at_host(scope)}|{question.interrupt.id}"
        host.run.journal.record(host.step.checkpoint, key, record, now=True)


def _callers(scope: TaskScope) -> Iterator[TaskScope]:
    """The tasks of the enclosing graphs, innermost first."""
    while (caller := scope.run.caller) is not None:
        yield (scope := caller)

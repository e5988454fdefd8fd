"""What is particular to a run that a worker starts: its options, and which tasks it leaves be."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from perdure._core import answers, outcome
from perdure._drive import config_merging
from perdure._drive.bridge import TRACE
from perdure._drive.journal import Journal
from perdure._drive.options import REPEATED
from perdure._io.driver import CLOCK, now
from perdure._model import config as configs
from perdure._model.constants import CONF, IDENTITY
from perdure._model.errors import DamagedRecordError, GraphInterrupt, PerdureError, StorageError
from perdure._model.ids import effect_key_of
from perdure._model.policies import retry_delay
from perdure._model.ports import QueueWriter
from perdure._model.records import Failure, Question, Status, TaskRecord, ThreadState, failure_of
from perdure._plan.plan import Plan

if TYPE_CHECKING:
    from perdure._drive.run import Run

_AFTER_OUTAGE = 5.0  # seconds
_KEPT = ("recursion_limit", "max_concurrency", "tags", "metadata", "run_name")
_OF_ONE_RUN = ("run_id", "assistant_id", "graph_id", "langgraph_auth_")


class NotDue(PerdureError):
    """Since the worker looked, someone else has gone on with the thread."""


class ConfigWithheld(PerdureError):
    """The thread's run had a secret or an object in its config, and the worker has none."""


def settings_of(run: Run) -> dict[str, Any]:
    """What the call added to the graph's own options."""
    config, own = run.config, (run.setup.config or {}).get(CONF, {})
    settings = {key: config[key] for key in _KEPT if key in config} if len(config) > 1 else {}
    if len(config[CONF]) > 1 and (
        given := {
            key: value
            for key, value in config[CONF].items()
            if key not in configs.COORDINATES
            and not str(key).startswith("__")
            and not (key in own and own[key] is value)
        }
    ):
        settings[CONF] = given
    if run.plan.name is None:
        settings[IDENTITY] = stored_identity(run.plan)
    return settings | dict(run.options.repeatable)


def stored_identity(plan: Plan) -> list[Any]:
    """The fields of a `GraphIdentity`, as they are stored."""
    return [*plan.identity._replace(target=plan.target)]


def config_for_another(run: Run) -> dict[str, Any]:
    """What a thread that this run begins takes from its call."""
    return of_another_run(settings_of(run))


def of_another_run(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = {k: v for k, v in settings.get(CONF, {}).items() if not str(k).startswith(_OF_ONE_RUN)}
    kept = settings.keys() & {"recursion_limit", "tags", "metadata"}
    return {CONF: given, **{key: settings[key] for key in kept}}


def resume_as_before(run: Run, journal: Journal) -> None:
    """Check that the thread is still due, and take up the options of the call that left it."""
    thread = journal.writer.thread
    if thread.status != "crashed" and (thread.wake_at is None or thread.wake_at > now()):
        raise NotDue(journal.thread_id)
    count_crash(thread, recovers=True)
    take_up_last_call(run, journal)


def count_crash(thread: ThreadState, recovers: bool) -> None:
    thread.crashes = thread.crashes + 1 if recovers and thread.status == "crashed" else 0


def take_up_last_call(run: Run, journal: Journal) -> None:
    settings = dict(journal.writer.stored_settings())
    if missing := [key for key in settings.pop("withheld", ()) if key not in run.config[CONF]]:
        raise ConfigWithheld(f"its config had {', '.join(map(repr, missing))}")
    if run.options.context is None and journal.writer.withholds_context:
        raise ConfigWithheld("its context had a secret or an object")
    settings.pop(TRACE, None)
    settings.pop(IDENTITY, None)
    repeated = {key: settings.pop(key) for key in REPEATED if key in settings}
    run.adopt(**repeated, repeatable=repeated)
    journal.set_durability(run.options.durability or "sync")
    run.config = config_merging.merge(run.config, settings)


def keep_limit(run: Run, journal: Journal) -> None:
    """A call that goes on with a thread keeps its `max_concurrency`, unless it gives another."""
    if "max_concurrency" not in run.config:
        with suppress(DamagedRecordError):
            if limit := journal.writer.stored_settings().get("max_concurrency"):
                run.config = {**run.config, "max_concurrency": limit}


async def leave_if_idle(run: Run, record: TaskRecord) -> None:
    """Pause again without running the node, if it would only come to the same wait."""
    assert run.journal is not None
    waits = answers.unanswered(record)
    at_breakpoint = record.breakpoints_shown and run.journal.writer.thread.status == "paused"
    for question in waits:
        if await is_due(run, run.journal, question):
            return
    if waits or (at_breakpoint and not record.questions):
        raise GraphInterrupt(tuple(question.interrupt for question in waits))


async def is_due(run: Run, journal: Journal, question: Question) -> bool:
    if question.kind == "budget" or (question.until is not None and question.until <= now()):
        return True
    if question.kind == "children":
        spawn_id = effect_key_of(journal.thread_id, question.interrupt.id)
        return not await journal.writer.awaits_children(run.io, spawn_id)
    return bool(question.signal and await journal.writer.signal(run.io, question.signal))


def next_time(run: Run, status: Status, error: BaseException | None) -> float | None:
    """When a worker should go on with the thread that `run` leaves in this status."""
    assert run.journal is not None
    if run.options.started_by_worker and type(error) is StorageError:
        return now() + _AFTER_OUTAGE  # no fault of the run's, and nobody was told
    if run.journal.cancelled:
        return None
    if status == "paused" and run.journal.missed_a_look:
        return 0.0
    unfinished = [task.record for task in run.step.tasks if not task.done]
    return outcome.due_at(status, unfinished, run.options.started_by_worker)


def with_retry(run: Run, error: Exception) -> tuple[Failure, float | None]:
    """The failure of a worker's run, and when its policy has the thread tried again."""
    assert run.journal is not None
    last = cast(QueueWriter, run.journal.writer).stored_failure()
    is_same_step = last is not None and run.state.resumed and run.step.records is not None
    retries = last.retries if last and is_same_step else 0
    delay = retry_delay(run.options.retry_errors, error, retries + 1, CLOCK.get().random())
    if delay is None or run.journal.cancelled:
        return failure_of(error), None
    return failure_of(error)._replace(retries=retries + 1), now() + delay


def is_still_paused(run: Run) -> bool:
    """Whether a subgraph's breakpoint, at which a stopped worker found the thread, still holds."""
    assert run.journal is not None
    if not run.step or run.journal.cancelled or run.journal.writer.thread.status != "paused":
        return False
    return any(
        task.record and task.record.breakpoints_shown and not task.done for task in run.step.tasks
    )

"""How a run finds its first step: new input, a continuation, an answer, or time travel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perdure._core import access, answers, frontier, outcome, results, resume, state
from perdure._core.step import Step, open_step
from perdure._drive import checkpoints, guests, plain_threads, recovery
from perdure._drive.bridge import TRACE
from perdure._drive.journal import Journal
from perdure._drive.ownership import copied_state, own_writes
from perdure._drive.snapshots import step_of
from perdure._drive.tasks import storable
from perdure._io.driver import now
from perdure._model.constants import CONF
from perdure._model.control import Command, has_answer
from perdure._model.crossings import RecordedCall
from perdure._model.errors import (
    EmptyInputError,
    GraphChangedError,
    InvalidUpdateError,
    ThreadBusyError,
    unknown_checkpoint,
)
from perdure._model.records import NOTHING, PATCH, Checkpoint, Frontier, Saved, TaskRecord
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._plan.schema import is_record

if TYPE_CHECKING:
    from perdure._drive.run import Run

Starts = Mapping[str, tuple[str, str]]


def open_unsaved(run: Run, input: Any) -> None:
    if input is None:
        raise EmptyInputError(
            "Received no input. None continues a thread, and needs a checkpointer; "
            "to start from an empty state, pass {}."
        )
    if isinstance(input, Command):
        _check_command(input)
        if has_answer(input):
            raise RuntimeError(
                "Cannot use Command(resume=...) without checkpointer: nothing remembers the "
                "question. Compile the graph with one."
            )
    plan = run.plan
    entry = plan.nodes[plan.entry]
    if (
        not entry.passive
        or run.fanout
        or run.options.interrupt_before
        or run.options.interrupt_after
        or plan.channels
        or plan.defaults
    ):
        begin(run, None, input)
        return
    # Nothing stores or watches the step in which START passes the input on, so it is done here.
    writes, goto = results.interpret(plan, entry, input)
    values = state.apply(plan, state.seed(plan), writes)
    first = Checkpoint("", "", None, 0, "loop", values, frontier.after(plan, entry, goto))
    run.step, run.state.stop = open_step(plan, first), run.limit
    run.show_if_written(values, writes)


async def open_root(run: Run, journal: Journal, input: Any) -> None:
    command, writer = _check_command(input) if isinstance(input, Command) else None, journal.writer
    _admit_user(run, journal, input)
    trace = {TRACE: own} if run.span is not None and (own := run.span.follow(writer)) else {}
    if run.options.started_by_worker:
        recovery.resume_as_before(run, journal)
        if trace:
            writer.stage_settings({**writer.stored_settings(), **trace})
    else:
        again = run.options.queued is not None and run.options.queued.attempt > 1
        recovery.count_crash(writer.thread, recovers=again)
        if input is None or command is not None:
            recovery.keep_limit(run, journal)
        writer.stage_settings(recovery.settings_of(run) | trace)
    saved, starts, rewound = await _addressed(run, journal)
    if run.is_guest and not answers.open_to_guest(
        guests.pending_in(saved), run.options.caller_id, input.resume
    ):
        sent = (journal.thread_id, run.options.caller_id, writer.thread.owner, input.resume)
        raise await guests.refusal(run.io, writer, *sent)
    continues = saved is not None and (input is None or command is not None)
    _open_meter(run, journal, writer.stored_spending() if continues else None)
    if continues and saved and run.setup.may_record and writer.was_recorded(saved.checkpoint):
        run.setup = replace(run.setup, records=True)  # a turn is recorded to its end
    writer.records_calls = run.setup.records
    if saved is not None and continues:
        _continue_root(run, journal, saved, command, starts, rewound)
        if run.options.context is None:
            stored = WITHHELD_CONTEXT if writer.withholds_context else writer.stored_context()
            run.adopt(context=coerce_context(run.plan.context_schema, stored))
            return _record_run(run, journal)
    elif input is None or (command is not None and has_answer(command)):
        answers.match(command and command.resume, (), journal.thread_id)
        raise nothing_to_continue(journal.thread_id)
    else:
        _admit_turn(run, journal)
        begin(run, saved, input, rewound)
        if any(question.kind == "children" for question in guests.pending_in(saved)):
            await writer.cancel_children(run.io)
    writer.stage_context(run.options.context)
    return _record_run(run, journal)


def nothing_to_continue(thread_id: str) -> EmptyInputError:
    return EmptyInputError(
        f"Received no input, and thread {thread_id!r} has nothing to continue. "
        "Check the thread_id, or start it with an input."
    )


def _record_run(run: Run, journal: Journal) -> None:
    """What a replay must give the run, but for its secrets."""
    if run.setup.records and run.step.tasks:
        plain_threads.watch()  # so that the calls on them are recorded too
        writer, is_withheld = journal.writer, journal.writer.withholds_context
        given: dict[str, Any] = {"config": recovery.of_another_run(writer.stored_settings())}
        given |= {"withheld": True} if is_withheld else {"context": run.options.context}
        given |= {"async": run.io.is_async, "exit": journal.defers}
        given["stops"] = [run.options.interrupt_before, run.options.interrupt_after]
        journal.record_call(run.step.checkpoint, RecordedCall("run", "", "", now(), 0, given))


def _admit_user(run: Run, journal: Journal, input: Any) -> None:
    """Another user than the owner may bring an answer, and nothing else."""
    thread = journal.writer.thread
    answering = isinstance(input, Command) and has_answer(input)
    if thread.owner is None:
        if (caller := run.options.caller_id) is None:
            return
        is_let_in = run.options.preauthorized and not (input is None or isinstance(input, Command))
        thread.owner = caller if is_let_in else access.owner_in_run(None, caller, thread.status)
    run.adopt(user_id=thread.owner)
    only_answers = answering and input.update is None and not input.goto
    if run.is_guest and not (only_answers and not run.config[CONF].get("checkpoint_id")):
        raise guests.not_theirs(journal.thread_id, run.options.caller_id, thread.owner)


def _admit_turn(run: Run, journal: Journal) -> None:
    thread = journal.writer.thread
    if run.options.spares_pause and outcome.is_unfinished(
        thread.status, thread.wake_at, thread.asked_at
    ):
        raise ThreadBusyError(f"Thread {journal.thread_id!r} has unfinished work.")
    thread.begins_turn, thread.parent = True, thread.parent or run.options.parent


def _open_meter(run: Run, journal: Journal, spent: Any) -> None:
    if spent is None:
        journal.writer.stage_spending(None)
    if spent is not None or run.options.budget is not None:
        from perdure._drive.meter import open_meter

        open_meter(run, spent)


def _check_command(command: Command[Any]) -> Command[Any]:
    if command.graph == Command.PARENT:
        raise InvalidUpdateError("There is no parent graph: this Command is the run's own input.")
    if not (has_answer(command) or command.update or command.goto):
        raise EmptyInputError("Received empty Command input. Give it resume, update or goto.")
    return command


async def _addressed(run: Run, journal: Journal) -> tuple[Saved | None, Starts | None, bool]:
    """The root checkpoint that the config names, or the newest.

    Also where subgraphs start, which is None if no checkpoint is named, and whether any named
    checkpoint is older than its namespace's newest.
    """
    io, given = run.io, run.config[CONF]
    ns, id = given.get("checkpoint_ns") or "", given.get("checkpoint_id")
    if not id:
        return await journal.load(io, ""), None, False
    named = await journal.load(io, ns, id) or await journal.load(io, "", id)
    if named is None:
        raise unknown_checkpoint(journal.thread_id, ns, id)
    root, starts, rewound = named, {}, False
    levels = {**named.checkpoint.lineage.parents, named.checkpoint.ns: named.checkpoint.id}
    for ns, id in levels.items():
        level = named if ns == named.checkpoint.ns else await journal.load(io, ns, id)
        if level is None:
            raise unknown_checkpoint(journal.thread_id, ns, id)
        rewound = rewound or await journal.newest(io, ns) != id
        if ns:
            starts[level.checkpoint.lineage.address] = (ns, id)
        else:
            root = level
    return root, starts, rewound


def begin(run: Run, saved: Saved | None, input: Any, rewound: bool = False) -> None:
    """Write the checkpoint of a new input. The tasks of the step before it are dropped."""
    plan = run.plan
    entry, given = plan.nodes[plan.entry], {}
    if entry.action is None and (run.journal is not None or plan.defaults):
        # Now, so that a malformed input is refused before anything is stored.
        given = dict(state.stamp(plan, results.interpret(plan, entry, input)[0]))
        input = input if run.journal is None else copied_state(run, input, given)
    if saved is None:
        parent, values = None, state.seed(plan, given)
        start = Frontier((plan.entry,), (), NOTHING, (), input)
    else:
        parent, old = saved.checkpoint, step_to_write_on(run, saved)
        if run.caller is None:
            run.lineage = parent.lineage
        values = old.values if rewound else flattened(old).values
        values = state.apply(plan, values, ()) if plan.channels else values
        start = frontier.spent(plan, old.frontier)._replace(nodes=(plan.entry,), input=input)
    checkpoints.follow(run, parent, "input", values, start, rewound)
    run.state.stop = run.step.checkpoint.step + run.limit + 1


def flattened(step: Step) -> Step:
    """An eager step that has gone beyond its frontier, as an ordinary one of what it has left."""
    if step.branches is None or not any(map(step.branches.depth_of, step.tasks)):
        return step
    values, left = step.branches.merged(strict=False), step.branches.frontier()
    return open_step(
        step.plan, replace(step.checkpoint, values=values, frontier=left, carried=None)
    )


def step_to_write_on(run: Run, saved: Saved) -> Step:
    if run.plan.version is not None:
        from perdure._core.upgrades import check_not_newer

        check_not_newer(run.plan, saved.checkpoint, str(run.config[CONF].get("thread_id")))
    return step_of(run.plan, saved)


def check_runnable(step: Step, thread_id: str) -> None:
    going = [target for task in step.tasks if task.record for target in task.record.goto]
    if unknown := frontier.unknown_nodes(step.plan, step.frontier, going):
        raise GraphChangedError(
            f"Thread {thread_id!r} is waiting to run {', '.join(map(repr, unknown))}, which this "
            "graph does not have. Restore the node, pass renamed={old: new} to compile, or move "
            "the thread on with update_state(config, values, as_node=...)."
        )


def enter(run: Run, saved: Saved) -> Step:
    """Make a stored step the run's own."""
    assert run.journal is not None
    step = run.step = step_to_write_on(run, saved)
    check_runnable(step, run.journal.thread_id)
    run.state.stop = saved.checkpoint.step + run.limit + 2
    run.state.resumed = True
    if run.caller is None:
        run.lineage = saved.checkpoint.lineage
    return step


def fork(run: Run, step: Step, starts: Starts | None) -> Step:
    fork = checkpoints.draft(run, step.checkpoint, "fork", step.values, step.frontier)
    fork.starts, fork.carried = starts, step.checkpoint.carried
    checkpoints.branch(run, fork, rewound=True)
    return run.step


def _continue_root(
    run: Run,
    journal: Journal,
    saved: Saved,
    command: Command[Any] | None,
    starts: Starts | None,
    rewound: bool,
) -> None:
    step, status = enter(run, saved), journal.writer.thread.status
    answering = command is not None and has_answer(command)
    forks = resume.forks(saved, answering, rewound, starts)
    changed: dict[str, TaskRecord] = {}
    if command is not None and answering:
        at = (run.options.queued and run.options.queued.accepted_at) or now()
        sender = resume.Sender(journal.thread_id, run.options.caller_id, run.is_guest, at)
        given = state.detached(command.resume)  # its sender may go on using it
        tasks = [(task.key, task.record) for task in step.tasks]
        changed, run.state.offers, is_new = resume.accept(tasks, given, sender, status, forks)
        command = command if is_new else None
    if patch := resume.patched(run.plan, None if forks else saved.records.get(PATCH), command):
        changed[PATCH] = storable(run, replace(patch, writes=own_writes(run, {}, [*patch.writes])))
    if forks:
        step = fork(run, step, starts)
    elif resume.is_at_breakpoint(saved):
        # A run that ended in any other way than by pausing has shown it to nobody.
        run.state.at_breakpoint = status in ("crashed", "stopped", "error")
        if not run.state.at_breakpoint:
            changed.setdefault(PATCH, TaskRecord(PATCH))  # marks it as passed
    if changed:
        run.step = open_step(run.plan, step.checkpoint, {**(step.records or {}), **changed})
    for key, record in changed.items():
        journal.record(step.checkpoint, key, record, now=True)


def coerce_context(schema: Any, context: Any) -> Any:
    return schema(**context) if isinstance(context, dict) and is_record(schema) else context

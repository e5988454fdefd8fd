"""How a run finds its first step: new input, a continuation, an answer, or time travel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perdure._core import answers, frontier, results, state
from perdure._core.step import Step, open_step
from perdure._drive import guests, waking
from perdure._drive.bridge import TRACE
from perdure._drive.driver import now
from perdure._drive.journal import Journal
from perdure._drive.ownership import copied_state, own_writes
from perdure._drive.questions import ANY_QUESTION
from perdure._drive.snapshots import step_of, unknown_checkpoint
from perdure._drive.tasks import storable
from perdure._model.constants import CONF
from perdure._model.control import Command, has_answer
from perdure._model.errors import EmptyInputError, GraphChangedError, InvalidUpdateError
from perdure._model.records import NOTHING, PATCH, Answer, Checkpoint, Frontier, Saved, TaskRecord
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
        or run.audience
        or run.before
        or run.after
        or plan.channels
        or plan.defaults
    ):
        begin(run, None, input)
        return
    # Nothing stores or watches the step in which START passes the input on, so it is done here.
    writes, goto = results.interpret(plan, entry, input)
    values = state.apply(plan, state.seed(plan), writes)
    first = Checkpoint("", "", None, 0, "loop", values, frontier.after(plan, entry, goto))
    run.step, run.stop = open_step(plan, first), run.limit
    run.show_if_written(values, writes)


async def open_root(run: Run, journal: Journal, input: Any) -> None:
    command, writer = _check_command(input) if isinstance(input, Command) else None, journal.writer
    _admit_user(run, journal, input)
    trace = {TRACE: own} if run.span is not None and (own := run.span.follow(writer)) else {}
    if run.waking:
        waking.resume_as_before(run, journal)
        if trace:
            writer.stage_settings({**writer.stored_settings(), **trace})
    else:
        writer.standing.crashes = 0
        if input is None or command is not None:
            waking.keep_limit(run, journal)
        writer.stage_settings(waking.settings_of(run) | trace)
    saved, starts, rewound = await _addressed(run, journal)
    if run.is_guest and not answers.open_to_guest(
        guests.pending_in(saved), run.speaker, input.resume
    ):
        raise await guests.refusal(run.io, writer, journal.thread_id, run.speaker, input.resume)
    continues = saved is not None and (input is None or command is not None)
    _open_meter(run, journal, writer.stored_spending() if continues else None)
    if saved is not None and continues:
        _continue_root(run, journal, saved, command, starts, rewound)
        if run.context is None:
            stored = WITHHELD_CONTEXT if writer.withholds_context else writer.stored_context()
            run.context = coerce_context(run.plan.context_schema, stored)
            return
    elif input is None or (command is not None and has_answer(command)):
        answers.match(command and command.resume, (), journal.thread_id)
        raise EmptyInputError(
            f"Received no input, and thread {journal.thread_id!r} has nothing to continue. "
            "Check the thread_id, or start it with an input."
        )
    else:
        begin(run, saved, input, rewound)
    writer.stage_context(run.context)


def _admit_user(run: Run, journal: Journal, input: Any) -> None:
    """Another user than the owner may bring an answer, and nothing else."""
    standing = journal.writer.standing
    answering = isinstance(input, Command) and has_answer(input)
    if standing.owner is None:
        standing.owner = None if answering else run.speaker
        return
    run.user_id = standing.owner
    only_answers = answering and input.update is None and not input.goto
    if run.is_guest and not (only_answers and not run.config[CONF].get("checkpoint_id")):
        raise guests.not_theirs(journal.thread_id, run.speaker)


def _open_meter(run: Run, journal: Journal, spent: Any) -> None:
    if spent is None:
        journal.writer.stage_spending(None)
    if spent is not None or run.budget is not None:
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
        values = state.apply(plan, old.values, ()) if plan.channels else old.values
        start = frontier.spent(plan, old.frontier)._replace(nodes=(plan.entry,), input=input)
    run.follow(parent, "input", values, start, rewound)
    run.stop = run.step.checkpoint.step + run.limit + 1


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
    run.stop = saved.checkpoint.step + run.limit + 2
    run.resumed = True
    if run.caller is None:
        run.lineage = saved.checkpoint.lineage
    return step


def fork(run: Run, step: Step, starts: Starts | None) -> Step:
    fork = run.draft(step.checkpoint, "fork", step.values, step.frontier)
    fork.starts, fork.carried = starts, step.checkpoint.carried
    run.branch(fork, rewound=True)
    return run.step


def _continue_root(
    run: Run,
    journal: Journal,
    saved: Saved,
    command: Command[Any] | None,
    starts: Starts | None,
    rewound: bool,
) -> None:
    step = enter(run, saved)
    answering = command is not None and has_answer(command)
    # A checkpoint that an edit or a fork has just made is already a branch of its own.
    begun = any(record.seed is None for record in saved.records.values())
    unused = saved.checkpoint.source in ("update", "fork") and not begun and not starts
    forks = rewound or (starts is not None and not answering and not unused)
    changed: dict[str, TaskRecord] = {}
    if command is not None and answering and not _answer(run, step, command.resume, forks, changed):
        command = None
    patch = _patch(run, None if forks else saved.records.get(PATCH), command)
    if forks:
        step = fork(run, step, starts)
    elif saved.checkpoint.breakpoint and not saved.records:
        run.at_breakpoint = journal.writer.standing.status == "crashed"  # so nobody has seen it yet
        patch = patch or (None if run.at_breakpoint else TaskRecord(PATCH))
    if patch is not None:
        changed[PATCH] = patch
    if changed:
        run.step = open_step(run.plan, step.checkpoint, {**(step.records or {}), **changed})
    for key, record in changed.items():
        journal.record(step.checkpoint, key, record, now=True)


def _answer(run: Run, step: Step, resume: Any, forks: bool, changed: dict[str, TaskRecord]) -> bool:
    """Accept an answer into `changed` and `run.offers`. False if it repeats an earlier one."""
    assert run.journal is not None
    asking = [(task.key, task.record) for task in step.tasks if task.record is not None]
    pending = [q for _, record in asking for q in (record.questions if forks else record.pending())]
    if run.is_guest and not (pending := answers.open_to_guest(pending, run.speaker, resume)):
        raise guests.not_theirs(run.journal.thread_id, run.speaker)
    if forks:  # its tasks start afresh, so its questions have no deadlines yet
        pending = [question._replace(until=None) for question in pending]
    resume = state.detached(resume)  # its sender may go on using it
    given, at = answers.match(resume, pending, run.journal.thread_id), now()
    chosen = {q.interrupt.id: q for q in pending if q.interrupt.id in given}
    for question in chosen.values():
        answers.check_answerable(question, run.speaker, at, run.journal.thread_id)
    run.offers = {question.address: given[id] for id, question in chosen.items()}
    if forks:
        if not answers.is_map(resume, pending):
            run.offers = {ANY_QUESTION: resume}
        return True
    for key, record in asking:
        mine = [(q, id) for q in record.pending() if (id := q.interrupt.id) in given]
        receipts = [
            (q, Answer(id, q.interrupt.value, given[id], run.speaker, at, "resume"))
            for q, id in mine
        ]
        if receipts:
            changed[key] = answers.accept(record, receipts)
    if given:
        return True
    # Nothing is pending. Only at a breakpoint or after an edit can a question be expected.
    answered = any(answers.given_by_caller(record) and not record.done for _, record in asking)
    if run.journal.writer.standing.status == "paused" and (
        not answered or any(r.stops for _, r in asking)
    ):
        run.offers = {ANY_QUESTION: resume}
        return True
    return not answered and bool(step.tasks)


def _patch(run: Run, old: TaskRecord | None, command: Command[Any] | None) -> TaskRecord | None:
    """The step's record of input Commands, with this one's update and goto added."""
    if command is None or (command.update is None and not command.goto):
        return None
    plan, old = run.plan, old or TaskRecord(PATCH)
    writes = results.command_writes(plan, results.INPUT_COMMAND, command)
    goto = results.targets(plan, results.INPUT_COMMAND.name, command.goto)
    writes = own_writes(run, {}, state.stamp(plan, writes, convert=True))
    return storable(run, TaskRecord(PATCH, True, [*old.writes, *writes], [*old.goto, *goto]))


def coerce_context(schema: Any, context: Any) -> Any:
    return schema(**context) if isinstance(context, dict) and is_record(schema) else context

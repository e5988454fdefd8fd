"""A call that waits for someone else does so on a thread of its own, so that its session goes on.

That thread is a child of the session and runs the same graph. It asks, makes the call, and starts a
run of the session that tells the model of the outcome. An agent that is part of another graph has
no session of its own, so it asks in place.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langchain_core.messages import HumanMessage

from perdure._api import calls
from perdure._api.effects import effect_key
from perdure._api.graph import AnyGraph
from perdure._drive import recovery
from perdure._drive.config_merging import merge
from perdure._drive.options import RunOptions
from perdure._drive.run import Run
from perdure._drive.scope import TaskScope, current_scope
from perdure._drive.timers_and_signals import sleep
from perdure._io import background
from perdure._io.driver import Driver
from perdure._langchain.tools.node import needs_approval
from perdure._model.constants import APPROVAL_PREFIX, CONF, END
from perdure._model.errors import ThreadBusyError
from perdure._model.records import Question, ThreadInfo
from perdure._storage.log import RowLog
from perdure._threads import inspection, starting
from perdure.agents.context import APPROVAL, RUN_KEY, get_run_context
from perdure.agents.permissions import Approval, ToolCall

if TYPE_CHECKING:
    from perdure.agents.agent import Agent
    from perdure.agents.turn import Turn

ASK, REPORT = "await_approval", "report_outcome"  # the nodes

_NOTICE = (
    "[This is a notice from the system, and not from the user.] The call {tool}({args}) no longer "
    "waits for approval. Its outcome follows. Tell the user, and do not make the call again."
    "\n\n{result}"
)


def has_any(agent: Agent) -> bool:
    """Whether it or a member of its team has a tool that someone else approves."""
    tools = (tool for path in _paths(agent) for tool in path[-1].toolbox.local)
    return any(isinstance(needs_approval(tool), Approval) for tool in tools)


def _paths(agent: Agent) -> Iterator[tuple[Agent, ...]]:
    """From the agent to itself, and to each of its members at any depth."""
    yield (agent,)
    for member in getattr(agent.architecture, "members", {}).values():
        yield from ((agent, *path) for path in _paths(member))


def _path_to(agent: Agent, name: str, tool: str) -> tuple[Agent, ...] | None:
    """A name that was not given changes with the agent's instructions."""
    paths = [path for path in _paths(agent) if path[-1].toolbox.local_named(tool)]
    found = [path for path in paths if path[-1].name == name] or [
        path for path in paths if not path[-1].is_named
    ]
    return found[0] if len({id(path[-1]) for path in found}) == 1 else None


def _waiting_call(values: Any) -> Any:
    """What an approval's thread is about, or None in any other."""
    return (values.get(RUN_KEY) or {}).get(APPROVAL)


def asking_agent(scope: TaskScope) -> str:
    waiting = _waiting_call(scope.step.values)
    return waiting["agent"] if waiting else scope.run.setup.name


def _graph_of(root: Run) -> tuple[Agent, AnyGraph] | None:
    """The agent whose session the run is, and its graph as the run has it."""
    node = root.plan.nodes.get(ASK)
    if (agent := getattr(node and node.action and node.action.source, "agent", None)) is None:
        return None
    own = {"_plan": root.plan, "checkpointer": root.setup.saver, "store": root.setup.store}
    return agent, agent.graph.copy(own)


async def hand_over(io: Driver, scope: TaskScope, call: ToolCall) -> str | None:
    """Returns the id of the call's question, if that is open. None if it must ask in place."""
    root, name = scope.run.root, scope.run.setup.name
    found, log = _graph_of(root), root.setup.log
    if found is None or not isinstance(log, RowLog) or _waiting_call(root.step.values):
        return None
    if (path := _path_to(found[0], name, call.tool)) is None or path[-1].name != name:
        return None
    session_id, thread_id = str(root.config[CONF]["thread_id"]), APPROVAL_PREFIX + effect_key()
    waiting = {"agent": name, "call": {"name": call.tool, "args": call.args, "id": call.id}}
    thread = await io.blocking(_same_call, log, session_id, thread_id, waiting)
    if thread is None or (
        thread.thread_id == thread_id and thread.status in ("crashed", "error", "stopped")
    ):
        options = {"metadata": dict(get_run_context().metadata), APPROVAL: waiting}
        said = HumanMessage(f"The call of {call.tool} waits for approval.")
        given = RunOptions(root.options.context, caller_id=root.options.user_id, parent=session_id)
        config = merge(recovery.config_for_another(root), {CONF: {"thread_id": thread_id}})
        run = calls.new_run(found[1].copy({"budget": None}), io, config, given)
        with suppress(ThreadBusyError):  # a worker has recovered it
            await run.execute(None if thread else {"messages": [said], "run_options": options})
    asked = await io.blocking(_questions, log, thread.thread_id if thread else thread_id)
    return asked[0].interrupt.id if asked else ""


def _same_call(log: RowLog, session_id: str, thread_id: str, waiting: Any) -> ThreadInfo | None:
    """The call's own thread, or one on which the model has asked for the same before."""
    if own := log.thread(thread_id):
        return own
    for row in _open_threads(log, session_id):
        head = inspection.newest(log, row.thread_id)
        other = head and _waiting_call(head.checkpoint.values)
        if other and {**other["call"], "id": waiting["call"]["id"]} == waiting["call"]:
            return log.info(row)
    return None


def _open_threads(log: RowLog, session_id: str) -> Iterator[Any]:
    rows = log.children(session_id, open=True)
    return (row for row in rows if row.thread_id.startswith(APPROVAL_PREFIX))


def _questions(log: RowLog, thread_id: str) -> list[Question]:
    return inspection.pending(inspection.newest(log, thread_id))


def open_questions(log: RowLog, session_id: str) -> list[Question]:
    """Those of the session's calls that wait. It blocks."""
    asked = (q for row in _open_threads(log, session_id) for q in _questions(log, row.thread_id))
    return sorted((q for q in asked if q.kind == "answer"), key=lambda q: q.since or 0.0)


async def ask(turn: Turn) -> str:
    """One step asks and calls, so that no edit of the thread can come between the two."""
    from perdure.agents.approvals import RULES

    waiting, run = _waiting_call(turn.state), current_scope(ASK).run
    call = waiting["call"]
    if run.caller is not None or run.journal is None or run.journal.writer.thread.parent is None:
        raise ValueError("Only an agent can ask for a call to be approved. Give it a prompt.")
    if (path := _path_to(turn.agent, waiting["agent"], call["name"])) is None:
        raise LookupError(
            f"A call of {call['name']!r} waits for approval, and agent {waiting['agent']!r} has no "
            "such tool. Restore it, and retry this thread."
        )
    for member in path[1:]:
        RULES.set(member.rules.within(RULES.get()))
    (result,) = await type(turn)(path[-1], turn.io, turn.state).use_tools([call])
    args = json.dumps(call["args"], ensure_ascii=False, default=str)
    turn.finish(_NOTICE.format(tool=call["name"], args=args, result=result.text))
    return REPORT


async def report(turn: Turn) -> str:
    run = current_scope(REPORT).run
    assert run.journal is not None and isinstance(run.setup.log, RowLog)
    found, own_id, options = _graph_of(run), run.journal.thread_id, run.options
    if (session_id := run.journal.writer.thread.parent) is None or found is None:
        return END  # a copy of the thread
    given = {"metadata": turn.state[RUN_KEY].get("metadata")}
    input = {"messages": [HumanMessage(turn.state["output"], id=own_id)], "run_options": given}
    config = merge(recovery.config_for_another(run), {CONF: {"thread_id": session_id}})
    if run.setup.log.tables.database is not None:
        order = starting.Order(options.user_id, options.context, key=own_id)
        await turn.io.blocking(starting.start, found[1], input, config, order)
        return END
    while True:  # there is no queue to wait in
        as_owner = RunOptions(options.context, caller_id=options.user_id, spares_pause=True)
        with suppress(ThreadBusyError):
            await calls.new_run(found[1], turn.io, config, as_owner).execute(input)
            return END
        sleep(1)


async def tell_session(run: Run) -> None:
    """If `run` has ended an approval's thread, do the run that it started, as a worker would."""
    from perdure.worker.runner import Runner

    log, session_id = run.setup.log, run.journal and run.journal.writer.thread.parent
    if run.step.tasks or not (session_id and isinstance(log, RowLog) and (found := _graph_of(run))):
        return
    session = await run.io.blocking(log.thread, session_id)
    if session and session.queued_for is not None:
        work = Runner(log, [found[1]], None, None, max_crashes=5).advance(session)
        await background.call(run.io, lambda: work)

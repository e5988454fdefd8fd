"""`perdure run`: starts, answers or continues a thread."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure._api.calls import MAX_USER_ID
from perdure._api.graph import AnyGraph
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF, MISSING
from perdure._model.control import Command
from perdure._model.errors import (
    GraphChangedError,
    GraphDrained,
    StorageError,
    ThreadBusyError,
    UnknownInterruptError,
    is_invalid_resume,
    nearest,
)
from perdure._model.records import Failure
from perdure._project.errors import UsageError
from perdure._project.tracebacks import cause_of, is_refusal, trace_of
from perdure._storage.log import RowLog
from perdure._threads import diagnosis, inspection, listing
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.cli import advice, asking, budgeting, json_input, options, render, terminal
from perdure.cli.exits import FAILED, INTERRUPTED
from perdure.cli.options import option
from perdure.cli.progress import Progress
from perdure.cli.reports import as_wrong_usage
from perdure.cli.terminal import Line, stderr

if TYPE_CHECKING:
    from perdure.cli import driving

_JSON = "JSON|@FILE|-"
_UNREAD: Data = {"waits": [], "cancelled": False, "owner": None}
_INSTEAD = {
    "sleep": "It sleeps: once it is due, continue without --resume, or run `perdure worker`.",
    "signal": "It waits for a signal: send that with `perdure signal`.",
    "budget": "Its budget is spent: continue with a larger one, such as --max-steps N.",
    "children": "It waits for its children: continue without --resume, or run `perdure worker`.",
    "limit": "It waits for a limit: once it is due, continue without --resume.",
}


def run(
    target: options.Target,
    thread: Annotated[str | None, option("--thread", "ID", "By default a new one.")] = None,
    input: Annotated[str | None, option("--input", _JSON, "Start a turn with this.")] = None,
    resume: Annotated[
        str | None, option("--resume", _JSON, "Answer the thread's question.")
    ] = None,
    context: Annotated[str | None, option("--context", _JSON, "The run's context.")] = None,
    user: Annotated[str | None, option("--user", "ID", "Who runs or answers.")] = None,
    max_steps: budgeting.Steps = None,
    max_tokens: budgeting.Tokens = None,
    max_cost: budgeting.Cost = None,
    max_seconds: budgeting.Seconds = None,
    max_repeats: budgeting.Repeats = None,
    price: budgeting.Prices = None,
    is_async: Annotated[
        bool | None, typer.Option("--async/--sync", help="By default, what the nodes need.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    record: options.Record = False,
    db: options.Db = None,
    json: options.Json = False,
) -> int:
    """Run a graph, answer its question, or continue a thread.

    With neither --input nor --resume, the thread goes on from where it stopped or crashed.
    """
    from perdure.cli import graphs
    from perdure.cli.launching import Launch

    given = _given(thread, input, resume)
    known = None if context is None else json_input.read("--context", context)
    user, thread_id = _user_id(user), _thread_id(thread)
    limits = {"steps": max_steps, "tokens": max_tokens, "cost": max_cost, "seconds": max_seconds}
    budget = budgeting.given(price, **limits, repeats=max_repeats)
    screen = terminal.private_stdout() if json else terminal.stdout()
    served, project = graphs.of_target(target)
    options.compare_savers(graphs.compiled([served]), db)
    with ExitStack() as stack:
        saver = stack.enter_context(options.open_saver(db, create=input is not None))
        saver._log.records_all = record
        if input is None:
            options.known_thread(saver._log, thread_id)
        launch = Launch(served, project, saver, thread_id, continues=input is None)
        graph, drive = stack.enter_context(launch.opened(known, user, budget, is_async))
        session = _Session(graph, saver._log, thread_id, user, quiet)
        error = session.converse(drive, given, asks=not json and terminal.has_user())
        outcome, standing = session.outcome(error)
    if json:
        screen.json({**outcome, "waits": standing["waits"], "cancelled": standing["cancelled"]})
    elif not is_refusal(error):
        screen.lines(_report(outcome, standing))
        if outcome["next"]:
            commands = advice.Commands(thread_id, db, target, standing["owner"] and user)
            stderr().lines(commands.next_steps({**outcome, **standing}))
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return FAILED if error else 0


def _given(thread: str | None, input: str | None, resume: str | None) -> Any:
    if input is not None and resume is not None:
        raise UsageError("Give --input to start a turn or --resume to answer, but not both.")
    if input is None and thread is None:
        raise UsageError(
            "Give --input to start a thread ('{}' for an empty state), or --thread to go on with "
            "one. `perdure threads` lists them."
        )
    if input is None:
        return None if resume is None else Command(resume=json_input.read("--resume", resume))
    if (given := json_input.read("--input", input)) is None:
        raise UsageError("--input is null. Give '{}' for an empty state, or omit it to continue.")
    return given


def _thread_id(given: str | None) -> str:
    if given == "":  # most likely a shell variable that is not set
        raise UsageError("--thread is empty. Give an id, or omit it to start a new thread.")
    with as_wrong_usage(ValueError):
        return thread_id_of({CONF: {"thread_id": given or uuid.uuid4().hex[:12]}})


def _user_id(given: str | None) -> str | None:
    if given is not None and not 0 < len(given) <= MAX_USER_ID:
        raise UsageError(f"--user must have 1 to {MAX_USER_ID} characters. It has {len(given)}.")
    return given


@dataclass
class _Session:
    graph: AnyGraph
    log: RowLog
    thread_id: str
    user: str | None
    quiet: bool

    def converse(self, drive: driving.Drive, given: Any, asks: bool) -> BaseException | None:
        """Run until the end, or a pause that nobody answers. Returns what cut that short."""
        self._announce(given)
        try:
            self._turn_with_children(drive, given)
            while asks and (now := self.outcome(None))[0]["status"] == "paused":
                if (given := asking.next_input({**now[0], **now[1]}, self.user)) is MISSING:
                    break
                try:
                    self._turn_with_children(drive, given)
                except UsageError as refusal:
                    stderr().error(str(refusal))
        except UsageError:
            raise
        except GraphDrained as drained:
            stderr().say(f"The run was stopped: {drained.reason}.")
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                stderr().paragraph(trace_of(error), "red")
            return error
        return None

    def _announce(self, given: Any) -> None:
        info, screen = self.log.thread(self.thread_id), stderr()
        if not self.quiet:
            was = "new" if info is None else f"was {listing.status_of(self.log, info)}"
            screen.say(("Thread ", "dim"), (self.thread_id, "bold"), (f" ({was})", "dim"))
        keys = self.graph._plan.input_keys
        if info and info.graph[:1] not in ("", "#") and info.graph not in self.graph._plan.labels:
            screen.warning(f"the thread was last run by another graph, {info.graph!r}.")
        if isinstance(given, Command) and info and info.status == "done":
            screen.warning("the thread has finished, so the answer is not used.")
        if isinstance(given, dict) and keys and not self.graph._plan.state.bare:
            for key in (key for key in given if key not in keys):
                screen.warning(f"the graph takes no input {key!r}. {nearest(key, keys)}")

    def _turn_with_children(self, drive: driving.Drive, given: Any) -> None:
        self._turn(drive, given)
        while self.log.child_graphs and self._awaits_children():
            from perdure.cli.children import see_through

            if not see_through(self.graph.checkpointer, self.thread_id, self.quiet):
                return
            self._turn(drive, None)

    def _awaits_children(self) -> bool:
        kinds = {wait["kind"] for wait in self._standing()["waits"]}
        return "children" in kinds and "budget" not in kinds

    def _turn(self, drive: driving.Drive, given: Any) -> None:
        """Raises `UsageError` if the graph refused what it was given."""
        before = self.log.thread(self.thread_id)
        try:
            if self.quiet:
                drive(given, lambda *_: None)
            else:
                with Progress(stderr(), self.graph) as progress:
                    drive(given, progress.hear)
        except (StorageError, ThreadBusyError, GraphChangedError, GraphDrained):
            raise
        except UnknownInterruptError as error:
            raise UsageError(_unmatched(error, self._standing()["waits"])) from None
        except Exception as error:
            if is_invalid_resume(error):
                raise UsageError(f"The answer does not fit the question: {error}") from None
            unchanged = self.log.thread(self.thread_id) == before
            if unchanged and type(error) is PermissionError and error.errno is None:
                raise UsageError(f"{error} Say who you are with --user.") from None
            if unchanged and given is not None:
                raise UsageError(f"The graph refused its input: {cause_of(error)}") from None
            raise

    def outcome(self, error: BaseException | None) -> tuple[Data, Data]:
        """The result, and the diagnosis that says what could come next."""
        info = self.log.thread(self.thread_id)
        status, failure = "done" if info and info.status == "done" else "paused", None
        if error is not None and not isinstance(error, KeyboardInterrupt):
            status, failure = "error", Failure(f"{type(error).__name__}: {error}", trace_of(error))
        found = {"thread_id": to_data(self.thread_id), "status": status}
        try:
            state, standing = self._state(), self._standing()
        except (StorageError, GraphChangedError):
            if failure is None:
                raise
            state = {"values": None, "interrupts": [], "next": []}
            standing = _UNREAD
        return {**found, **state, "error": inspection.failure(failure)}, standing

    def _standing(self) -> Data:
        if (info := self.log.thread(self.thread_id)) is None:
            return _UNREAD
        return diagnosis.standing(self.log, info, inspection.newest(self.log, self.thread_id))

    def _state(self) -> dict[str, Any]:
        shot = self.graph.get_state({CONF: {"thread_id": self.thread_id}})
        view = self.graph._plan.output
        values = (
            shot.values if view.bare else {k: v for k, v in shot.values.items() if k in view.keys}
        )
        return {
            "values": to_data(values),
            "interrupts": [inspection.question(asked) for asked in shot.interrupts],
            "next": to_data(shot.next),
        }


def _unmatched(error: UnknownInterruptError, waits: list[Data]) -> str:
    if error.reason == "expired":
        return "The question has expired, so the answer was not taken. Continue without --resume."
    if waits and not error.interrupt_ids and not error.pending_ids:
        return f"The thread has no question to answer. {_INSTEAD[waits[0]['kind']]}"
    waiting = f"The thread waits for {', '.join(error.pending_ids) or 'no answer'}."
    if error.reason == "ambiguous":
        return f"""{waiting} Say which each answer is for: --resume '{{"ID": ANSWER, ...}}'."""
    return f"No open question has the id {', '.join(error.interrupt_ids)}. {waiting}"


def _report(outcome: Data, standing: Data) -> Iterator[Line]:
    yield [(f"Thread {outcome['thread_id']}", "bold"), ": ", render.status(outcome["status"])]
    if outcome["values"] is not None:
        yield from render.block(outcome["values"])
    for wait in standing["waits"]:
        yield from advice.wait(wait, standing["owner"])
    if any(standing.get("children", {}).values()):
        yield [(f"Children: {advice.children(standing['children'])}", "dim")]

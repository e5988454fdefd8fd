"""`perdure run`: starts, answers or continues a thread."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from perdure._api.graph import AnyGraph
from perdure._drive.config import thread_id_of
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
from perdure._storage.log import RowLog
from perdure.cli import asking, driving, inspection, json_input, options, render, targets, terminal
from perdure.cli.data import to_data
from perdure.cli.exits import FAILED, INTERRUPTED, UsageError
from perdure.cli.failures import cause_of, trace_of
from perdure.cli.progress import Progress
from perdure.cli.terminal import Line, stderr

_JSON = "JSON|@FILE|-"


def run(
    target: options.Target,
    thread: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="By default a new one.")
    ] = None,
    input: Annotated[
        str | None, typer.Option("--input", metavar=_JSON, help="Start a turn with this.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option("--resume", metavar=_JSON, help="Answer the thread's question.")
    ] = None,
    context: Annotated[
        str | None, typer.Option("--context", metavar=_JSON, help="The run's context.")
    ] = None,
    is_async: Annotated[
        bool | None, typer.Option("--async/--sync", help="By default, what the nodes need.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> int:
    """Run a graph, answer its question, or continue a thread.

    With neither --input nor --resume, the thread goes on from where it stopped or crashed.
    """
    given = _given(thread, input, resume)
    call = {} if context is None else {"context": json_input.read("--context", context)}
    thread_id = _thread_id(thread)
    screen = terminal.private_stdout() if json else terminal.stdout()
    graph = targets.load(target)
    with options.open_saver(db, create=input is not None) as saver:
        if input is None:
            options.known_thread(saver._log, thread_id)
        session = _Session(graph.copy({"checkpointer": saver}), saver._log, thread_id, quiet)
        is_async = driving.needs_async(graph) if is_async is None else is_async
        with driving.driver(session.graph, is_async, config=session.config, **call) as drive:
            error = session.converse(drive, given, asks=not json and terminal.has_user())
        outcome = session.outcome(error)
    if json:
        screen.json(outcome)
    else:
        screen.lines(_report(outcome))
        stderr().lines(_next_steps(outcome, target, thread_id, db))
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
    try:
        return thread_id_of({CONF: {"thread_id": given or uuid.uuid4().hex[:12]}})
    except ValueError as error:
        raise UsageError(str(error)) from None


@dataclass
class _Session:
    graph: AnyGraph
    log: RowLog
    thread_id: str
    quiet: bool

    @property
    def config(self) -> dict[str, Any]:
        return {CONF: {"thread_id": self.thread_id}}

    def converse(self, drive: driving.Drive, given: Any, asks: bool) -> BaseException | None:
        """Run until the end, or a pause that nobody answers. Returns what cut that short."""
        self._announce(given)
        try:
            self._turn(drive, given)
            while asks and (now := self.outcome(None))["status"] == "paused":
                if (given := asking.next_input(now["interrupts"], now["next"])) is MISSING:
                    break
                try:
                    self._turn(drive, given)
                except UsageError as refusal:
                    stderr().error(str(refusal))
        except UsageError:
            raise
        except GraphDrained:
            pass
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                stderr().paragraph(trace_of(error), "red")
            return error
        return None

    def _announce(self, given: Any) -> None:
        info, screen = self.log.thread(self.thread_id), stderr()
        if not self.quiet:
            was = "new" if info is None else f"was {inspection.status_of(info)}"
            screen.say(("Thread ", "dim"), (self.thread_id, "bold"), (f" ({was})", "dim"))
        warning, keys = ("Warning: ", "yellow"), self.graph._plan.input_keys
        if isinstance(given, Command) and info and info.status == "done":
            screen.say(warning, "the thread has finished, so the answer is not used.")
        if isinstance(given, dict) and keys and not self.graph._plan.state.bare:
            for key in (key for key in given if key not in keys):
                screen.say(warning, f"the graph takes no input {key!r}. {nearest(key, keys)}")

    def _turn(self, drive: driving.Drive, given: Any) -> None:
        """Raises `UsageError` if the graph refused what it was given."""
        before = self.log.thread(self.thread_id)
        try:
            if self.quiet:
                drive(given, lambda *_: None)
            else:
                with Progress(stderr(), self.graph._plan.nodes) as progress:
                    drive(given, progress.hear)
        except (StorageError, ThreadBusyError, GraphChangedError):
            raise
        except UnknownInterruptError as error:
            raise UsageError(_unmatched(error)) from None
        except Exception as error:
            if is_invalid_resume(error):
                raise UsageError(f"The answer does not fit the question: {error}") from None
            if given is not None and self.log.thread(self.thread_id) == before:
                raise UsageError(f"The graph refused its input: {cause_of(error)}") from None
            raise

    def outcome(self, error: BaseException | None) -> dict[str, Any]:
        info = self.log.thread(self.thread_id)
        status, failure = "done" if info and info.status == "done" else "paused", None
        if error is not None and not isinstance(error, KeyboardInterrupt):
            status, failure = "error", Failure(f"{type(error).__name__}: {error}", trace_of(error))
        found = {"thread_id": to_data(self.thread_id), "status": status}
        try:
            state = self._state()
        except StorageError:
            if failure is None:
                raise
            state = {"values": None, "interrupts": [], "next": []}
        return {**found, **state, "error": inspection.failure(failure)}

    def _state(self) -> dict[str, Any]:
        shot, view = self.graph.get_state(self.config), self.graph._plan.output
        values = (
            shot.values if view.bare else {k: v for k, v in shot.values.items() if k in view.keys}
        )
        return {
            "values": to_data(values),
            "interrupts": [inspection.question(asked) for asked in shot.interrupts],
            "next": to_data(shot.next),
        }


def _unmatched(error: UnknownInterruptError) -> str:
    waiting = f"The thread waits for {', '.join(error.pending_ids) or 'no answer'}."
    if error.reason == "ambiguous":
        return f"""{waiting} Say which each answer is for: --resume '{{"ID": ANSWER, ...}}'."""
    return f"No open question has the id {', '.join(error.interrupt_ids)}. {waiting}"


def _report(outcome: dict[str, Any]) -> Iterator[Line]:
    yield [
        ("Thread ", "bold"),
        (outcome["thread_id"], "bold"),
        ": ",
        render.status(outcome["status"]),
    ]
    if outcome["values"] is not None:
        yield from render.block(outcome["values"])
    yield from render.questions(outcome["interrupts"])


def _next_steps(
    outcome: dict[str, Any], target: str, thread_id: str, db: str | None
) -> Iterator[Line]:
    words = ["run", target, "--thread", thread_id]
    if db is not None and db != os.environ.get("PERDURE_DB"):
        words += ["--db", "URL" if "://" in db and not db.startswith("sqlite:") else db]
    again, asked = render.command(*words), outcome["interrupts"]
    if asked:
        answer = "JSON" if len(asked) == 1 else """'{"ID": ANSWER, ...}'"""
        yield [("To answer: ", "dim"), f"{again} --resume {answer}"]
    elif outcome["next"]:
        yield [("To continue: ", "dim"), again]

"""Runs an agent's graph for a user, in a session or as part of the run that calls it."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, cast
from uuid import uuid4

from langchain_core.messages import BaseMessage

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._core import access, answers
from perdure._drive import guests
from perdure._drive.options import RunOptions
from perdure._drive.questions import When
from perdure._drive.run import Run
from perdure._drive.scope import running_scope
from perdure._io import aio
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive, drive_stream
from perdure._model.budgets import Budget
from perdure._model.constants import CONF, MISSING
from perdure._model.control import Command, Interrupt
from perdure._model.errors import UnknownThreadError
from perdure._model.numbers import whole_number
from perdure._model.records import ThreadInfo
from perdure._storage.log import RowLog
from perdure._threads import continuing, starting
from perdure._threads.handles import RunHandle
from perdure._threads.starting import IfBusy, Order, key_in_task
from perdure.agents import approval_threads, events
from perdure.agents.context import APPROVAL, RUN_KEY, checked_metadata, user_or_anonymous
from perdure.agents.events import LISTENING, Event, EventKind
from perdure.agents.outputs import OutputSchema
from perdure.agents.refusals import not_theirs, reworded
from perdure.agents.results import NO_ANSWER, RunResult, Usage
from perdure.agents.spending import with_open_step
from perdure.agents.state import USAGE_KEY, charge, messages_of

Prompt = str | BaseMessage | dict[str, Any] | list[Any]


class UnknownSessionError(UnknownThreadError):
    """There is no session of that id."""


class Sessions:
    """The methods of `Agent` that run it."""

    name: str
    output_schema: OutputSchema | None
    bound: AnyGraph  # by this name the engine finds the graph that a node wraps

    @property
    def graph(self) -> AnyGraph:
        """The compiled graph. Its input is `{"prompt": ...}` or `{"messages": [...]}`."""
        return self.bound

    async def run(
        self,
        prompt: Prompt,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        output_retries: int | None = None,
        budget: Budget | None = None,
    ) -> RunResult:
        """Answer `prompt`, or pause. The same `session_id` continues a conversation.

        A session belongs to its first `user_id`, and None is the anonymous user. Inside a node
        or tool, a call without `session_id` is part of the calling run.
        """
        input = _input(prompt, metadata, self.graph, output_schema, output_retries)
        return await self._execute(self._new_run(aio.ASYNC, session_id, user_id, budget), input)

    def run_sync(
        self,
        prompt: Prompt,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        output_retries: int | None = None,
        budget: Budget | None = None,
    ) -> RunResult:
        """Answers `prompt`, or pauses, in code that is not async.

        This is the blocking form of `run`. It works where an event loop is running too.
        """
        input = _input(prompt, metadata, self.graph, output_schema, output_retries)
        return drive(self._execute(self._new_run(SYNC, session_id, user_id, budget), input))

    def start(
        self,
        prompt: Prompt,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        output_retries: int | None = None,
        budget: Budget | None = None,
        context: Any = None,
        delay: When | None = None,
        key: str | None = None,
        if_busy: IfBusy = "enqueue",
    ) -> RunHandle[RunResult]:
        """Commit a run for any worker to perform. The last four options are `graph.start`'s."""
        order = Order(user_id, context, delay, key_in_task(key), if_busy, budget, self._result_of)
        input = _input(prompt, metadata, self.graph, output_schema, output_retries)
        return self._start(input, session_id, order)

    async def astart(self, prompt: Prompt, **options: Any) -> RunHandle[RunResult]:
        """Commits a run for a worker, and returns its handle. The async form of `start`."""
        return await aio.ASYNC.blocking(lambda: self.start(prompt, **options))

    async def resume(
        self,
        session_id: str,
        answer: Any = MISSING,
        *,
        user_id: str | None = None,
        budget: Budget | None = None,
    ) -> RunResult:
        """Answer the session's question, or several as `{id: answer}`, and go on.

        Without `answer` it goes on after an error, a crash, a signal or a spent budget.
        """
        return await self._resume(aio.ASYNC, session_id, answer, user_id, budget)

    def resume_sync(
        self,
        session_id: str,
        answer: Any = MISSING,
        *,
        user_id: str | None = None,
        budget: Budget | None = None,
    ) -> RunResult:
        """Answers a session's question, or goes on without an answer.

        The blocking form of `resume`.
        """
        return drive(self._resume(SYNC, session_id, answer, user_id, budget))

    async def stream(
        self,
        prompt: Prompt | None = None,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        answer: Any = MISSING,
        metadata: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        output_retries: int | None = None,
        budget: Budget | None = None,
    ) -> AsyncIterator[Event]:
        """The events of `run` or, without a prompt, of `resume`. The run waits for its reader.

        The last is "completed", with the result, or "error", after which the error is raised.
        """
        input = (
            None
            if prompt is None
            else _input(prompt, metadata, self.graph, output_schema, output_retries)
        )
        run, input = await self._opened(aio.ASYNC, input, session_id, answer, user_id, budget)
        async with aclosing(self._events(run, input, prompt)) as stream:
            async for event in stream:
                yield event

    def stream_sync(
        self,
        prompt: Prompt | None = None,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        answer: Any = MISSING,
        metadata: Mapping[str, Any] | None = None,
        output_schema: Any = None,
        output_retries: int | None = None,
        budget: Budget | None = None,
    ) -> Iterator[Event]:
        """Yields the events of a run or a resume. The blocking form of `stream`."""
        input = (
            None
            if prompt is None
            else _input(prompt, metadata, self.graph, output_schema, output_retries)
        )
        run, input = drive(self._opened(SYNC, input, session_id, answer, user_id, budget))
        take, started = self._listen(run, prompt)
        yield started
        try:
            with reworded(run):
                yield from drive_stream(run.execute(input), take)
            result = drive(self._outcome(run))
        except Exception as error:
            yield from events.of_error(started, error)
            raise
        yield from events.of_result(started, result)

    def _listen(self, run: Run, prompt: Any) -> tuple[Callable[[], Iterator[Event]], Event]:
        """What takes the run's waiting events, and its first event."""
        run.config[CONF][LISTENING] = True
        take = calls.open_stream(run, "custom", (), True, "v1")
        started = Event(EventKind.STARTED, {"prompt": prompt}, _session_of(run), self.name)
        return lambda: (events.of_chunk(started, chunk) for _, chunk in take()), started

    async def _events(self, run: Run, input: Any, prompt: Any) -> AsyncGenerator[Event]:
        take, started = self._listen(run, prompt)
        yield started
        try:
            with reworded(run):
                async with aclosing(aio.drive_stream(run.execute(input), take)) as stream:
                    async for event in stream:
                        yield event
            result = await self._outcome(run)
        except Exception as error:
            for event in events.of_error(started, error):
                yield event
            raise
        for event in events.of_result(started, result):
            yield event

    async def signal(
        self,
        session_id: str,
        name: str,
        payload: Any = None,
        *,
        user_id: str | None = None,
        key: str | None = None,
    ) -> None:
        """Queue `payload` for the session's `wait_for(name)`. A worker or `resume` then goes on."""
        await self._signal(aio.ASYNC, session_id, name, payload, user_id, key)

    def signal_sync(
        self,
        session_id: str,
        name: str,
        payload: Any = None,
        *,
        user_id: str | None = None,
        key: str | None = None,
    ) -> None:
        """Queues a payload for a session's `wait_for`. The blocking form of `signal`."""
        drive(self._signal(SYNC, session_id, name, payload, user_id, key))

    async def messages(self, session_id: str, *, user_id: str | None = None) -> list[BaseMessage]:
        """The session's whole conversation."""
        return await self._messages(aio.ASYNC, session_id, user_id)

    def messages_sync(self, session_id: str, *, user_id: str | None = None) -> list[BaseMessage]:
        """Returns a session's conversation. The blocking form of `messages`."""
        return drive(self._messages(SYNC, session_id, user_id))

    async def pending(
        self, session_id: str, *, user_id: str | None = None
    ) -> tuple[Interrupt[Any], ...]:
        """What the session waits for. An approver gets the questions that name them."""
        return await self._pending(aio.ASYNC, session_id, user_id)

    def pending_sync(
        self, session_id: str, *, user_id: str | None = None
    ) -> tuple[Interrupt[Any], ...]:
        """Returns a session's open questions. The blocking form of `pending`."""
        return drive(self._pending(SYNC, session_id, user_id))

    async def _signal(
        self,
        io: Driver,
        session_id: str,
        name: str,
        payload: Any,
        user_id: str | None,
        key: str | None,
    ) -> None:
        await self._check_owner(io, session_id, user_id)
        await io.blocking(lambda: self.graph.signal(_config(session_id), name, payload, key=key))

    async def _messages(
        self, io: Driver, session_id: str, user_id: str | None
    ) -> list[BaseMessage]:
        await self._check_owner(io, session_id, user_id)
        state = await self.graph._get_state(io, _config(session_id), False)
        return list(state.values.get("messages", ()))

    async def _pending(
        self, io: Driver, session_id: str, user_id: str | None
    ) -> tuple[Interrupt[Any], ...]:
        config, user = _config(session_id), user_or_anonymous(user_id)
        log, is_theirs = self._log(session_id), await self._is_theirs(io, session_id, user)
        elsewhere = await io.blocking(approval_threads.open_questions, log, session_id)
        if is_theirs:
            own = (await self.graph._get_state(io, config, False)).interrupts
            return (*own, *(question.interrupt for question in elsewhere))
        here = guests.pending_in(await log.reader(session_id, self.graph._plan).load(io, ""))
        if not (theirs := answers.open_to_guest([*here, *elsewhere], user, None)):
            raise PermissionError(not_theirs(session_id, user))
        return tuple(question.interrupt for question in theirs)

    async def _as_subgraph(
        self, io: Driver, prompt: Prompt, output_schema: Any = None
    ) -> RunResult:
        run = self._new_run(io, None, None, None)
        return await self._execute(run, _input(prompt, None, self.graph, output_schema, None))

    async def _resume(
        self, io: Driver, session_id: str, answer: Any, user_id: str | None, budget: Budget | None
    ) -> RunResult:
        return await self._execute(
            *await self._opened(io, None, session_id, answer, user_id, budget)
        )

    async def _opened(
        self,
        io: Driver,
        input: Any,
        session_id: Any,
        answer: Any,
        user_id: str | None,
        budget: Budget | None,
    ) -> tuple[Run, Any]:
        """A run and its input. Without `input`, it goes on with the session."""
        if input is None:
            session = await self._thread(io, session_id)
            if answer is not MISSING:  # it may be for a call that waits on a thread of its own
                asked = (self._log(session_id), session, answer, user_or_anonymous(user_id))
                session_id = (await io.blocking(continuing.asking_thread, *asked)).thread_id
                input = Command(resume=answer)
        elif answer is not MISSING:
            raise TypeError("Give stream() something new to work on or an answer, not both.")
        return self._new_run(io, session_id, user_id, budget), input

    def _log(self, session_id: str) -> RowLog:
        return cast("RowLog", calls.log_of(self.graph.checkpointer, _config(session_id)))

    async def _thread(self, io: Driver, session_id: str) -> ThreadInfo:
        if (thread := await io.blocking(self._log(session_id).thread, session_id)) is None:
            raise UnknownSessionError(
                f"{self.name!r} has no session {session_id!r}. Check the id, and that db= is what "
                "it was when the session began. Without db=, sessions are only in memory."
            )
        return thread

    async def _is_theirs(self, io: Driver, session_id: str, user: str) -> bool:
        """Or would be, once they ran it."""
        thread = await self._thread(io, session_id)
        return access.is_theirs(user, access.owner_in_run(thread.owner, user, thread.status))

    async def _check_owner(self, io: Driver, session_id: str, user_id: str | None) -> None:
        if not await self._is_theirs(io, session_id, user := user_or_anonymous(user_id)):
            raise PermissionError(not_theirs(session_id, user))

    def _start(self, input: Any, session_id: str | None, order: Order) -> RunHandle[Any]:
        config = None if session_id is None else _config(session_id)
        order = order._replace(user_id=user_or_anonymous(order.user_id), whole=True)
        return starting.start(self.graph, input, config, order)

    def _new_run(
        self, io: Driver, session_id: str | None, user_id: str | None, budget: Budget | None
    ) -> Run:
        graph, nested = self.graph, session_id is None and running_scope() is not None
        config = None if nested else _config(uuid4().hex if session_id is None else session_id)
        caller_id = None if nested and user_id is None else user_or_anonymous(user_id)
        return calls.new_run(graph, io, config, RunOptions(budget=budget, caller_id=caller_id))

    async def _execute(self, run: Run, input: Any) -> RunResult:
        if run.caller is not None:
            calls.listen(run, None)
        with reworded(run):
            await run.execute(input)
        return await self._outcome(run)

    async def _outcome(self, run: Run) -> RunResult:
        result = self._result(run)
        if run.caller is None:
            await approval_threads.tell_session(run)
        if run.state.interrupts and run.caller is None and not run.is_guest:
            return replace(result, usage=await with_open_step(run, result.usage))
        return result

    def _result(self, run: Run) -> RunResult:
        values = run.output() or {}
        if run.step.checkpoint.source == "input":
            values = {"messages": values.get("messages", ())}  # the rest is the last run's
        result = self._result_of(values, run.questions(), _session_of(run))
        if run.caller is not None:
            charge(values.get(USAGE_KEY, {}) if result.run_id else {})
        is_answered = run.is_guest and not result.pending
        return replace(result, stop_reason="answered") if is_answered else result

    def _result_of(
        self, values: Any, asked: Sequence[Interrupt[Any]], session_id: str | None
    ) -> RunResult:
        if values.get("run_options") is not None:  # it has not begun
            values = {"messages": values.get("messages", ())}
        context, reason = values.get(RUN_KEY, {}), values.get("stop_reason")
        shape = context.get("output_schema")
        schema = OutputSchema.restored(shape) if shape else self.output_schema
        ended = reason is not None and not asked
        is_typed = ended and reason not in NO_ANSWER and APPROVAL not in context
        return RunResult(
            output=values["output"] if ended else "",
            parsed=schema.parse(values["parsed"]) if is_typed and schema else None,
            stop_reason=str(reason) if ended else "interrupted",
            pending=tuple(asked),
            usage=Usage(**values.get(USAGE_KEY, {})),
            session_id=session_id,
            run_id=context.get("run_id"),
            messages=list(values.get("messages", ())),
        )


def _session_of(run: Run) -> str | None:
    return run.config[CONF].get("thread_id")  # type: ignore[no-any-return]


def _config(session_id: Any) -> dict[str, Any]:
    if not isinstance(session_id, str) or not session_id:
        raise ValueError(f"session_id must be text that is not empty, not {session_id!r:.100}.")
    return {CONF: {"thread_id": session_id}}


def _input(
    prompt: Any, metadata: Any, graph: Any, schema: Any, retries: int | None
) -> dict[str, Any]:
    options = {
        "metadata": checked_metadata(metadata, graph),
        "output_schema": None if schema is None else OutputSchema.of(schema).stored(),
        "output_retries": None if retries is None else whole_number("output_retries", retries, 0),
    }
    return {"messages": messages_of(prompt), "run_options": options}

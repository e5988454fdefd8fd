"""One request's work from its input to its result, as MCP and A2A see it.

A job is a run with input, and the runs that go on from it: answers, wakings and retries. Nothing is
stored of it but those runs, so any replica can say where it stands, also after a crash.
"""

from __future__ import annotations

import asyncio
from asyncio import to_thread
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import msgspec

from perdure._core import resume
from perdure._io.sync import SYNC, drive
from perdure._model.constants import END
from perdure._model.ids import derived_id, is_interrupt_id
from perdure._model.records import Saved
from perdure._model.snapshots import StateUpdate
from perdure._storage.queue.events import Event
from perdure._storage.queue.runs import Patience, QueuedRun
from perdure._threads import inspection
from perdure._threads.plain_json import plain
from perdure._threads.run_requests import output_for_clients
from perdure._threads.views import open_questions
from perdure.server import wire
from perdure.server.errors import Refused, not_found
from perdure.server.protocols.reading import checked
from perdure.server.routes import accepting, sse
from perdure.server.routes.accepting import NewRun
from perdure.server.routes.common import Access
from perdure.server.routes.state import edit
from perdure.server.wire import Json

_LOOK = 0.5  # seconds between looks at a thread that sleeps
_STORED = ["updates", "custom", "messages-tuple"]


class Question(NamedTuple):
    id: str  # of its interrupt or, at a breakpoint, of its checkpoint
    value: Any
    schema: Json | None

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else wire.text(self.value)

    def shown(self) -> Json:
        return {"id": self.id, "value": self.value, "response_schema": self.schema}


class Standing(NamedTuple):
    state: Literal["working", "asking", "completed", "failed", "cancelled"]
    run: QueuedRun  # the last
    questions: Sequence[Question] = ()
    error: str | None = None  # why it failed, or why its last answer was refused
    checkpoint: str | None = None  # at which it has completed


class Job:
    """Whoever makes one has checked that its caller may read the thread."""

    def __init__(self, api: Access, first: QueuedRun) -> None:
        self.api, self.id, self.thread_id = api, first.run_id, first.thread_id
        self.assistant_id, self._first = first.assistant_id, first
        self._since = first.number  # the first run whose events are news
        self._told: set[str] = set()

    @classmethod
    async def start(
        cls, api: Access, assistant_id: str, input: Any, thread_id: str, run_id: str
    ) -> Job:
        """With the `run_id` of one that has started already, it is that one."""
        order = {"input": input, "if_not_exists": "create", "multitask_strategy": "reject"}
        return cls(api, await _queued(api, assistant_id, thread_id, run_id, order))

    @classmethod
    async def named(cls, api: Access, id: str) -> Job:
        run = await to_thread(api.backend.queue.get, id)
        if run is not None and _has_input(run):
            try:
                return cls(api, await api.run(run.thread_id, id))
            except Refused as refusal:  # which would name the thread
                if refusal.status not in (403, 404):
                    raise
        raise not_found("Task", id)

    @classmethod
    async def on_thread(cls, api: Access, thread_id: str) -> list[Job]:
        """The oldest first."""
        await api.thread(thread_id)
        runs = await to_thread(api.backend.queue.after, thread_id, 0)
        return [cls(api, run) for run in runs if _has_input(run)]

    # Reading

    async def standing(self) -> Standing:
        return await to_thread(self._standing)

    async def follow(self) -> AsyncGenerator[Event | Standing | None, None]:
        """Its events, and last where it stands once it is not working. None is a heartbeat."""
        followers, told = self.api.backend.followers, self._told
        while True:
            standing, (runs, _) = await self.standing(), await to_thread(self._runs)
            news = [run for run in runs if run.number >= self._since and run.run_id not in told]
            for run in news:
                told.add(run.run_id)
                async with aclosing(followers.follow(run.run_id, 0)) as chunks:
                    async for chunk in chunks:
                        if not chunk:
                            yield None
                        for event in chunk:
                            yield event
            if not news and standing.state != "working":
                yield standing
                return
            if not news:
                await asyncio.sleep(_LOOK)
                await self.api.run(self.thread_id, self.id)  # it may have been deleted

    async def settled(self) -> Standing:
        async with aclosing(self.follow()) as news:
            while not isinstance(one := await anext(news), Standing):
                pass
        return one

    async def output(self, standing: Standing) -> Any:
        """A run keeps its output for minutes, and its checkpoint for as long as the thread does."""
        queue, run = self.api.backend.queue, standing.run
        if standing.checkpoint == run.checkpoint:
            (output,) = await to_thread(queue.parts, run.run_id, "output")
            if output is not None:
                return output_for_clients(run, output)
        async with self.api.view(await self.api.thread(self.thread_id)) as view:
            shot = await to_thread(view.state, {"checkpoint_id": standing.checkpoint or ""})
        if view.graph is None:  # the rest of its state may be private
            raise Refused(409, "The result cannot be read, since its graph is not served here.")
        values, shown = plain(shot.values), view.graph._plan.output
        is_whole = shown.bare or not isinstance(values, dict)
        return values if is_whole else {key: values[key] for key in shown.keys if key in values}

    def _runs(self) -> tuple[list[QueuedRun], bool]:
        """Its runs, and whether another job has followed it."""
        found = self.api.backend.queue.after(self.thread_id, self._first.number - 1)
        if not found or found[0].run_id != self.id:
            raise not_found("Task", self.id)
        first, *later = found
        own = list(takewhile(lambda run: not _has_input(run), later))
        return [first, *own], len(own) < len(later)

    def _standing(self) -> Standing:
        while True:
            runs = self._runs()
            standing = self._judged(*runs)
            if standing.state == "working" or self._runs() == runs:
                return standing

    def _judged(self, runs: list[QueuedRun], is_followed: bool) -> Standing:
        if unfinished := [run for run in runs if not run.over]:
            return Standing("working", unfinished[0])
        refusal = None
        for run in reversed(runs):
            (record,) = self.api.backend.queue.parts(run.run_id, "error")
            told = self.api.error_of(run, record)
            error = told["message"] if told else None
            if not (record and record.get("refusal")) or run.run_id == self.id:
                break
            refusal = refusal or error
        if run.status != "success":
            is_cancelled = run.status == "interrupted"
            return Standing("cancelled" if is_cancelled else "failed", run, (), error)
        if (left := self._saved(run.checkpoint)) is None:  # it has been pruned
            raise not_found("Task", self.id)
        if not inspection.tasks_due(left):
            return Standing("completed", run, checkpoint=run.checkpoint)
        return Standing("cancelled", run) if is_followed else self._paused(runs[-1], refusal)

    def _paused(self, run: QueuedRun, refusal: str | None) -> Standing:
        """Its last run has paused. A script or an operator may have gone on with the thread."""
        log = self.api.backend.log
        info, head = log.thread(self.thread_id), self._saved(None)
        if info is None or head is None:
            raise not_found("Task", self.id)
        if info.status in ("running", "crashed"):
            return Standing("working", run)
        if not inspection.tasks_due(head):
            if head.checkpoint.source == "update":
                return Standing("cancelled", run)
            return Standing("completed", run, checkpoint=head.checkpoint.id)
        asked = [one.interrupt for one in open_questions(log, info, head)]
        if questions := [_question(one.id, plain(one.value), one.response_schema) for one in asked]:
            return Standing("asking", run, questions, refusal)
        if info.wake_at is not None or info.queued_for is not None:
            return Standing("working", run)
        if info.status == "paused" and not inspection.pending(head):
            nodes = ", ".join(inspection.next_nodes(head))
            text = f"The run has stopped at a breakpoint before {nodes}. Go on?"
            question = Question(head.checkpoint.id, text, {"type": "boolean"})
            return Standing("asking", run, [question])
        said = "It has stopped, perhaps at its budget, and only the operator can go on with it."
        return Standing("failed", run, (), said)

    def _saved(self, checkpoint_id: str | None) -> Saved | None:
        reader = self.api.backend.log.reader(self.thread_id, None)
        return drive(reader.load(SYNC, "", checkpoint_id))

    # Steering

    async def has(self, run_id: str) -> bool:
        """Whether this is one of its runs. If so, `follow` begins there."""
        found = [run for run in (await to_thread(self._runs))[0] if run.run_id == run_id]
        self._since = found[0].number if found else self._since
        return bool(found)

    async def answer(self, answers: Mapping[str, Any], run_id: str | None = None) -> None:
        """By the questions' ids. The same answers again, or the same `run_id`, change nothing."""
        run_id = run_id or repeatable_id(self.api, self.id, answers)
        if await self.has(run_id):
            return
        open = {question.id for question in (await self.standing()).questions}
        if (late := sorted(answers.keys() - open)) or not answers:
            if await self.has(run_id):  # its twin was faster
                return
            raise resume.answered_already(self.thread_id, [f"{id:.40}" for id in late[:5]])
        order: Json = {"command": {"resume": dict(answers)}}
        for id in (id for id in answers if not is_interrupt_id(id)):
            if not isinstance(answers[id], bool):
                raise Refused(422, "At a breakpoint, answer true to go on, or false to cancel.")
            if not answers[id]:
                await self.cancel()
                return
            order = {"checkpoint_seen": id}
        run = await _queued(self.api, self.assistant_id, self.thread_id, run_id, order)
        self._since = run.number

    async def cancel(self) -> None:
        """Also withdraws its open questions, so that nobody approves what was called off."""
        api = self.api
        await api.run(self.thread_id, self.id, "update", action="interrupt", metadata={})
        if (standing := await self.standing()).state not in ("working", "asking"):
            raise Refused(409, f"It has {standing.state} already, so there is nothing to cancel.")
        await api.backend.threads.acancel(self.thread_id)
        for run in await to_thread(api.backend.queue.unfinished, self.thread_id):
            async with aclosing(sse.until_over(api, run)) as beats:
                if await anext(beats, None):  # a sync node cannot be stopped, and is not waited for
                    return
        head = await to_thread(self._saved, None)
        if inspection.pending(head) or (await self.standing()).state == "asking":
            await edit(api, await api.thread(self.thread_id), {}, [[StateUpdate(None, END)]])


def repeatable_id(api: Access, *parts: Any) -> str:
    """The same for the same caller and parts, so that a request may be sent again."""
    return derived_id(msgspec.json.encode([api.caller.identity, *parts], order="sorted").decode())


def _has_input(run: QueuedRun) -> bool:
    return run.patience != Patience.NONE


def _question(id: str, value: Any, schema: Any) -> Question:
    """An agent's request for approval has no schema of its own."""
    if schema is None and isinstance(value, dict) and value.get("kind") == "approval":
        return Question(id, value, _APPROVAL)
    return Question(id, value, plain(schema))


_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


async def _queued(
    api: Access, assistant_id: str, thread_id: str, run_id: str, order: Json
) -> QueuedRun:
    streaming = {"stream_mode": _STORED, "stream_subgraphs": True}
    given = checked(NewRun, {"assistant_id": assistant_id, **streaming, **order})
    granted = await accepting.order_of(api, given, thread_id, run_id)
    run_id = granted.run_id  # a guest's answer gets one of its own
    try:
        await accepting.submit(api, [granted])
    except Exception:  # a repeat is refused in many ways, before its id is looked at
        if await to_thread(api.backend.queue.get, run_id) is None:
            raise
    run = await to_thread(api.backend.queue.get, run_id)
    if run is None or run.thread_id != thread_id:
        raise not_found("Run", run_id)
    return run

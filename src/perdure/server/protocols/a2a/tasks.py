"""A job as a task, and its events as the task's updates."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from a2a.helpers import new_data_part
from a2a.server.events import Event as Update
from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

from perdure._model.ids import derived_id
from perdure.server.protocols.a2a.parts import parts_of
from perdure.server.protocols.jobs import Job, Standing
from perdure.server.protocols.offers import blocks_in

_RESULT = "result"  # the id of a task's one artifact
_STATES = {
    "working": TaskState.TASK_STATE_WORKING,
    "asking": TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


async def task_of(job: Job, standing: Standing, with_result: bool = True) -> Task:
    task = Task(id=job.id, context_id=job.thread_id, status=_status(job, standing))
    if standing.state == "completed" and with_result:
        task.artifacts.append(_result(parts_of(await job.output(standing))))
    return task


async def updates(job: Job) -> AsyncGenerator[Update, None]:
    """A model's text fills the artifact as it comes, and the result then replaces that."""
    working, writing = TaskStatus(state=_STATES["working"]), None
    yield Task(id=job.id, context_id=job.thread_id, status=working)
    async with aclosing(job.follow()) as news:
        while not isinstance(one := await anext(news), Standing):
            if one is not None and one.mode == "custom":
                data = msgspec.json.decode(one.data)
                part = Part(text=data) if isinstance(data, str) else new_data_part(data)
                status = TaskStatus(state=working.state, message=_message(job, [part]))
                yield TaskStatusUpdateEvent(task_id=job.id, context_id=job.thread_id, status=status)
            elif one is not None and one.mode == "messages":
                chunk = msgspec.json.decode(one.data)[0]
                blocks = blocks_in(chunk) if chunk["type"] == "AIMessageChunk" else []
                if text := "".join(block.get("text", "") for block in blocks):
                    yield _written(job, _result([Part(text=text)]), append=writing == chunk["id"])
                    writing = chunk["id"]
    task = await task_of(job, one)
    for artifact in task.artifacts:
        yield _written(job, artifact, last_chunk=True)
    yield TaskStatusUpdateEvent(task_id=job.id, context_id=job.thread_id, status=task.status)


def _result(parts: list[Part]) -> Artifact:
    return Artifact(artifact_id=_RESULT, name=_RESULT, parts=parts)


def _written(
    job: Job, artifact: Artifact, append: bool = False, last_chunk: bool = False
) -> Update:
    return TaskArtifactUpdateEvent(
        task_id=job.id,
        context_id=job.thread_id,
        artifact=artifact,
        append=append,
        last_chunk=last_chunk,
    )


def _status(job: Job, standing: Standing) -> TaskStatus:
    texts = [standing.error, *(question.text for question in standing.questions)]
    parts = [Part(text=text) for text in texts if text]
    if standing.questions:
        parts.append(new_data_part({"questions": [one.shown() for one in standing.questions]}))
    status = TaskStatus(
        state=_STATES[standing.state], message=_message(job, parts) if parts else None
    )
    status.timestamp.FromMilliseconds(int(standing.run.updated_at * 1000))
    return status


def _message(job: Job, parts: list[Part]) -> Message:
    message = Message(role=Role.ROLE_AGENT, task_id=job.id, context_id=job.thread_id, parts=parts)
    message.message_id = derived_id(message.SerializeToString(deterministic=True).hex())
    return message

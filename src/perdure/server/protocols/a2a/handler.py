"""A2A's methods for one caller and one assistant."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from a2a import types
from a2a.server.events import Event as Update
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.task import validate_page_size
from google.protobuf.json_format import MessageToDict

from perdure.server.errors import Refused
from perdure.server.protocols.a2a import parts, tasks
from perdure.server.protocols.jobs import Job, repeatable_id
from perdure.server.protocols.offers import offer_of
from perdure.server.refusals import explained
from perdure.server.routes.common import Access

_ERRORS: dict[int, type[errors.A2AError]] = {
    **dict.fromkeys((401, 403), errors.InvalidRequestError),
    **dict.fromkeys((404, 422), errors.InvalidParamsError),
    409: errors.UnsupportedOperationError,
}


@contextmanager
def _in_a2a(special: dict[int, type[errors.A2AError]] | None = None) -> Iterator[None]:
    """The SDK would send the text of any other exception to the caller."""
    try:
        yield
    except errors.A2AError:
        raise
    except Exception as error:
        refusal = explained(error)
        kind = (_ERRORS | (special or {})).get(refusal.status, errors.InternalError)
        raise kind(refusal.detail, {"status": str(refusal.status)}) from None


class Handler(RequestHandler):
    def __init__(self, api: Access, assistant: str) -> None:
        self._api, self._assistant_id = api, api.assistant_id(assistant)

    async def _job(self, id: str) -> Job:
        with _in_a2a({404: errors.TaskNotFoundError}):
            job = await Job.named(self._api, id)
        if job.assistant_id != self._assistant_id:
            raise errors.TaskNotFoundError(f"Task {id!r:.200} not found.")
        return job

    async def _accept(self, params: types.SendMessageRequest) -> Job:
        """The same message again finds what it did before, and does nothing more."""
        api, message = self._api, params.message
        if params.configuration.HasField("task_push_notification_config"):
            await self._refuse_push()
        run_id = repeatable_id(api, self._assistant_id, MessageToDict(message))
        if not message.task_id:
            offer = await offer_of(api, self._assistant_id)
            offer.check(input := parts.input_in(message, offer))
            thread_id = message.context_id or repeatable_id(api, run_id)
            return await Job.start(api, self._assistant_id, input, thread_id, run_id)
        job = await self._job(message.task_id)
        if message.context_id not in ("", job.thread_id):
            raise errors.InvalidParamsError(f"Task {job.id} belongs to another context.")
        standing = await job.standing()
        if not await job.has(run_id):
            if standing.state != "asking":
                raise Refused(409, f"Task {job.id} is {standing.state}, and has no open question.")
            await job.answer(parts.answers_in(message, standing.questions), run_id)
        return job

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, context: Any) -> types.Task:
        with _in_a2a():
            job = await self._accept(params)
            waits = not params.configuration.return_immediately
            return await tasks.task_of(job, await (job.settled() if waits else job.standing()))

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: Any
    ) -> AsyncGenerator[Update, None]:
        with _in_a2a():
            async with aclosing(tasks.updates(await self._accept(params))) as updates:
                async for update in updates:
                    yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: Any
    ) -> AsyncGenerator[Update, None]:
        with _in_a2a():
            standing = await (job := await self._job(params.id)).standing()
            if standing.state == "asking":
                yield await tasks.task_of(job, standing)
                return
            if standing.state != "working":
                raise Refused(409, f"Task {job.id} is {standing.state}. Get it, to see its result.")
            await job.has(standing.run.run_id)
            async with aclosing(tasks.updates(job)) as updates:
                async for update in updates:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: Any) -> types.Task:
        with _in_a2a():
            job = await self._job(params.id)
            return await tasks.task_of(job, await job.standing())

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: Any) -> types.Task:
        with _in_a2a({409: errors.TaskNotCancelableError}):
            await (job := await self._job(params.id)).cancel()
            return await tasks.task_of(job, await job.standing())

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: Any
    ) -> types.ListTasksResponse:
        if not params.context_id or params.status or params.HasField("status_timestamp_after"):
            raise errors.UnsupportedOperationError("Tasks are listed by their contextId alone.")
        validate_page_size(size := params.page_size or DEFAULT_LIST_TASKS_PAGE_SIZE)
        with _in_a2a():
            found = await Job.on_thread(self._api, params.context_id)
            jobs = [job for job in reversed(found) if job.assistant_id == self._assistant_id]
            if params.page_token not in (ids := ["", *(job.id for job in jobs)]):
                raise Refused(422, "The pageToken is none of this list.")
            start, whole = ids.index(params.page_token), params.include_artifacts
            page = jobs[start : start + size]
            return types.ListTasksResponse(
                tasks=[await tasks.task_of(job, await job.standing(), whole) for job in page],
                next_page_token=page[-1].id if start + size < len(jobs) else "",
                page_size=size,
                total_size=len(jobs),
            )

    async def _refuse_push(self, params: Any = None, context: Any = None) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push

    async def on_get_extended_agent_card(self, params: Any, context: Any) -> NoReturn:
        raise errors.UnsupportedOperationError("The agent's card says all there is.")

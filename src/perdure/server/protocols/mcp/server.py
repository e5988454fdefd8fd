"""The MCP server of one caller. A tool call starts a job, follows it, and asks its questions."""

from __future__ import annotations

from contextlib import aclosing, suppress
from itertools import count
from typing import Any
from uuid import uuid4

import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from perdure import __version__
from perdure._model.constants import INTERRUPT
from perdure._model.json_schemas import misfits
from perdure._storage.queue.events import Event
from perdure.server.errors import Refused, not_found
from perdure.server.protocols.jobs import Job, Question, Standing, repeatable_id
from perdure.server.protocols.mcp import forms, tools
from perdure.server.protocols.offers import offer_of
from perdure.server.refusals import explained
from perdure.server.routes.common import Access
from perdure.server.wire import Json

Context = ServerRequestContext[Any]
Result = types.CallToolResult | types.InputRequiredResult


class Connection:
    """What depends on the transport. This one lasts, so the SDK can send requests over it."""

    def can_elicit(self, context: Context) -> bool:
        capabilities = context.session.client_capabilities
        return has_forms(capabilities.elicitation if capabilities else None)

    async def accepted(self, job: Job) -> None:
        """The job is stored, and the call now waits for it."""

    async def ask(self, context: Context, job: Job, question: Question) -> None:
        """Returns when the user has answered, or will not. Only before 2026-07-28."""
        with suppress(MCPError):  # the question stays open
            form = forms.form_of(question)
            reply = await context.session.elicit_form(question.text, form, context.request_id)
            await take(job, {question.id: reply})


def has_forms(capability: types.ElicitationCapability | None) -> bool:
    return capability is not None and (capability.form is not None or capability.url is None)


async def take(job: Job, replies: dict[str, Any]) -> None:
    """The forms that were accepted answer their questions. Other questions stay open."""
    asked = {question.id: question for question in (await job.standing()).questions}
    accepted = {
        id: reply.content or {}
        for id, reply in replies.items()
        if isinstance(reply, types.ElicitResult) and reply.action == "accept"
    }
    if accepted:
        # A repeat is known by its forms, which cannot be read once their questions are gone.
        run_id = repeatable_id(job.api, job.id, accepted)
        answers = {
            id: forms.answer_in(asked[id], content) if id in asked else None
            for id, content in accepted.items()
        }
        await job.answer(answers, run_id)


def server_for(api: Access, connection: Connection) -> Server[Any]:
    async def list_tools(_context: Context, _params: Any) -> types.ListToolsResult:
        try:
            found = []
            for name, id in (await tools.assistants_by_name(api)).items():
                with suppress(Refused):  # one factory that fails must not hide the others
                    found.append(tools.tool_of(name, await offer_of(api, id)))
        except Exception as error:
            raise MCPError(types.INTERNAL_ERROR, explained(error).detail) from None
        return types.ListToolsResult(tools=[*found, tools.RESUME, tools.CANCEL])

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> Result:
        try:
            return await _Call(api, connection, context, params).result()
        except MCPError:
            raise
        except Exception as error:
            return tools.failure(explained(error).detail)

    return Server(
        "perdure",
        version=__version__,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda _: None,  # no argument is mirrored in a header
    )


class _Call:
    def __init__(
        self,
        api: Access,
        connection: Connection,
        context: Context,
        params: types.CallToolRequestParams,
    ) -> None:
        self._api, self._connection, self._context, self._params = api, connection, context, params
        self._can_elicit, self._progress = connection.can_elicit(context), count()

    async def result(self) -> Result:
        params, arguments = self._params, self._params.arguments or {}
        if params.request_state is not None:  # its questions' forms have come back
            job = await Job.named(self._api, params.request_state)
            await take(job, replies := params.input_responses or {})
            return await self._see_through(job, asked=set(replies))
        for own in (tools.RESUME, tools.CANCEL):
            if params.name == own.name:
                if problems := misfits(own.input_schema, arguments):
                    raise Refused(422, f"{problems:.1000}")
                return await self._go_on(arguments, cancels=own is tools.CANCEL)
        if (id := (await tools.assistants_by_name(self._api)).get(params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r:.200}.")
        input, thread_id = tools.input_in(await offer_of(self._api, id), arguments)
        job = await Job.start(self._api, id, input, thread_id or str(uuid4()), str(uuid4()))
        return await self._see_through(job, asked=set())

    async def _go_on(self, arguments: Json, cancels: bool) -> Result:
        thread_id = arguments[tools.THREAD]
        if not (jobs := await Job.on_thread(self._api, thread_id)):
            raise not_found("A call on thread", thread_id)
        if cancels:
            await jobs[-1].cancel()
            return tools.cancelled(jobs[-1], await jobs[-1].standing())
        if answers := arguments.get("answers"):
            if self._can_elicit:  # or a model could approve what its user has declined
                raise Refused(403, "Leave out `answers`. The server asks the user itself.")
            await jobs[-1].answer(answers)
        return await self._see_through(jobs[-1], asked=set())

    async def _see_through(self, job: Job, asked: set[str]) -> Result:
        """The user is asked each question once in a call."""
        await self._connection.accepted(job)
        await self._report(f"Running on thread {job.thread_id}")
        while (standing := await self._follow(job)).state == "asking" and self._can_elicit:
            if not (new := [one for one in standing.questions if one.id not in asked]):
                break
            if self._context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                requests: Any = {question.id: elicitation_of(question) for question in new}
                return types.InputRequiredResult(input_requests=requests, request_state=job.id)
            asked.add(new[0].id)
            await self._connection.ask(self._context, job, new[0])
        if standing.state != "completed":
            return tools.unfinished(job, standing, self._can_elicit)
        offer = await offer_of(self._api, job.assistant_id)
        return tools.result_of(job, offer, await job.output(standing))

    async def _follow(self, job: Job) -> Standing:
        async with aclosing(job.follow()) as news:
            while not isinstance(one := await anext(news), Standing):
                if (told := "Working" if one is None else _progress_in(one)) is not None:
                    await self._report(told)
        return one

    async def _report(self, message: str) -> None:
        await self._context.session.report_progress(next(self._progress), None, message)


def elicitation_of(question: Question) -> types.ElicitRequest:
    form = forms.form_of(question)
    params = types.ElicitRequestFormParams(message=question.text, requested_schema=form)
    return types.ElicitRequest(params=params)


def _progress_in(event: Event) -> str | None:
    if event.mode == "custom":
        data = msgspec.json.decode(event.data)
        return data if isinstance(data, str) else event.data.decode()
    if event.mode == "updates":
        nodes = msgspec.json.decode(event.data).keys() - {INTERRUPT, "__metadata__"}
        return f"Finished {', '.join(sorted(nodes))}" if nodes else None
    return None

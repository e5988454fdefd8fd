"""Crons."""

from __future__ import annotations

from asyncio import to_thread
from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal
from uuid import uuid4

from fastapi import Response
from pydantic import Field

from perdure._io.driver import now
from perdure._model import labels
from perdure._threads import run_requests
from perdure._threads.plain_json import plain
from perdure.server import schedules, wire
from perdure.server.auth import as_uuid
from perdure.server.errors import Refused, not_found
from perdure.server.routes import accepting
from perdure.server.routes.accepting import RunOptions
from perdure.server.routes.common import (
    Access,
    Api,
    Body,
    Id,
    Metadata,
    Page,
    new_router,
    nothing,
    paged,
    reply,
)
from perdure.server.tables.assistants import Assistant
from perdure.server.tables.crons import Cron
from perdure.server.wire import Json

router = new_router("Crons")

Short = Annotated[str, Field(max_length=256)]

_OWN = {"schedule", "timezone", "enabled", "on_run_completed"}


class CronChange(RunOptions):
    NULLABLE: ClassVar = ("end_time",)

    schedule: Short | None = None
    timezone: Short | None = None
    end_time: datetime | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] = "delete"


class NewCron(CronChange):
    assistant_id: str
    schedule: Short


class CronFilter(Body):
    assistant_id: str | None = None
    thread_id: str | None = None
    enabled: bool | None = None
    metadata: Metadata = Field(default_factory=dict)


class CronSearch(CronFilter, Page):
    sort_by: Literal[
        "cron_id",
        "assistant_id",
        "thread_id",
        "created_at",
        "updated_at",
        "next_run_date",
        "end_time",
    ] = "created_at"


def _shown(cron: Cron) -> Json:
    body = cron.body
    return {
        **{key: getattr(cron, key) for key in ("cron_id", "assistant_id", "thread_id")},
        **{key: body[key] for key in (*sorted(_OWN), "metadata")},
        "user_id": cron.owner,
        "payload": {
            "assistant_id": cron.assistant_id,
            **run_requests.shown_of_served(body["order"])["kwargs"],
        },
        "created_at": wire.moment(cron.created_at),
        "updated_at": wire.moment(cron.updated_at),
        "end_time": wire.moment(body["end_time"]),
        "next_run_date": wire.moment(cron.next_at),
        "now": wire.moment(now()),
    }


def _timing(given: CronChange, only_set: bool) -> Json:
    fields = given.model_dump(include={*_OWN, "end_time"}, exclude_unset=only_set)
    if (end := given.end_time) is not None:
        fields["end_time"] = (end if end.tzinfo else end.replace(tzinfo=UTC)).timestamp()
    return fields


async def _entitle(api: Access, request: Json, assistant: Assistant, thread_id: str | None) -> None:
    """A cron may do only what its caller could do now."""
    grant = await accepting.authorize(api, request, assistant.assistant_id, thread_id, str(uuid4()))
    if thread_id is not None:
        await api.granted_thread(thread_id, grant)


async def _create(api: Access, given: NewCron, thread_id: str | None) -> Response:
    id, request, owner = uuid4(), accepting.request_of(api, given), api.caller.identity
    value: Json = {"cron_id": id, "thread_id": as_uuid(thread_id), "user_id": owner}
    value |= {"schedule": given.schedule, "end_time": given.end_time}
    value |= {"payload": request, "metadata": request["metadata"]}
    await api.caller.may("crons", "create", value)
    metadata = plain({**request["metadata"], **value["metadata"]})
    assistant = await api.assistant(given.assistant_id, "use")
    await _entitle(api, request, assistant, thread_id)
    body = {**_timing(given, only_set=False), "metadata": metadata, "order": plain(request)}
    next_at = schedules.next_tick(body, at := now())
    cron = Cron(str(id), owner, thread_id, assistant.assistant_id, at, at, next_at, body)
    await to_thread(api.backend.crons.create, cron)
    return reply(_shown(cron))


@router.post("/runs/crons")
async def create_cron(api: Api, given: NewCron) -> Response:
    """Each tick runs on a new thread."""
    return await _create(api, given, None)


@router.post("/threads/{thread_id}/runs/crons")
async def create_thread_cron(api: Api, thread_id: Id, given: NewCron) -> Response:
    return await _create(api, given, thread_id)


async def _matching(api: Access, given: CronFilter) -> list[Json]:
    grant = await api.caller.may("crons", "search", value := given.model_dump())
    wanted = labels.within(value["metadata"])
    assistant_id = given.assistant_id and api.assistant_id(given.assistant_id)
    return [
        _shown(cron)
        for cron in await to_thread(api.backend.crons.all, grant.owner)
        if grant.covers(cron.owner, cron.body["metadata"])
        and assistant_id in (None, cron.assistant_id)
        and given.thread_id in (None, cron.thread_id)
        and given.enabled in (None, cron.body["enabled"])
        and wanted <= labels.of(cron.body["metadata"])
    ]


@router.post("/runs/crons/search")
async def search_crons(api: Api, given: CronSearch) -> Response:
    return paged(await _matching(api, given), given, given.sort_by)


@router.post("/runs/crons/count")
async def count_crons(api: Api, given: CronFilter) -> Response:
    return reply(len(await _matching(api, given)))


async def _cron(api: Access, cron_id: str, action: str, value: Json) -> Cron:
    value["cron_id"] = as_uuid(cron_id)
    grant = await api.caller.may("crons", action, value)
    cron = await to_thread(api.backend.crons.get, cron_id)
    if cron is None or not grant.covers(cron.owner, cron.body["metadata"]):
        raise not_found("Cron", cron_id)
    return cron


@router.get("/runs/crons/{cron_id}")
async def get_cron(api: Api, cron_id: Id) -> Response:
    return reply(_shown(await _cron(api, cron_id, "read", {})))


@router.patch("/runs/crons/{cron_id}")
async def update_cron(api: Api, cron_id: Id, given: CronChange) -> Response:
    """`metadata` is merged, and other fields are replaced."""
    asked = accepting.request_of(api, given)
    # `checkpoint_during` sets the durability too.
    named = (given.model_fields_set - {"metadata"}) | {"durability"}
    while True:
        changes = {key: asked[key] for key in named & asked.keys()}
        value = {"payload": changes, "schedule": given.schedule, "metadata": dict(given.metadata)}
        old = await _cron(api, cron_id, "update", value)
        metadata = plain({**old.body["metadata"], **value["metadata"]})  # type: ignore[dict-item]
        request = {**old.body["order"], **plain(changes), "metadata": dict(metadata)}
        if api.caller.user is not None:  # nobody may make another user's cron do their bidding
            request["user"] = asked["user"]
            await _entitle(
                api, request, await api.assistant(old.assistant_id, "use"), old.thread_id
            )
        body = {**old.body, **_timing(given, only_set=True), "metadata": metadata, "order": request}
        # From just before a tick that is due, so that a change does not lose it.
        since = min(now(), old.next_at - 1) if old.next_at and given.schedule is None else now()
        if await to_thread(api.backend.crons.update, old, body, schedules.next_tick(body, since)):
            if (cron := await to_thread(api.backend.crons.get, cron_id)) is None:
                raise Refused(404, f"Cron {cron_id} has just been deleted.")
            return reply(_shown(cron))


@router.delete("/runs/crons/{cron_id}", status_code=204)
async def delete_cron(api: Api, cron_id: Id) -> Response:
    await _cron(api, cron_id, "delete", {})
    await to_thread(api.backend.crons.delete, cron_id)
    return nothing()

"""The store. Unless a handler decides otherwise, each user sees a part of it that is their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from perdure._memory.served import home_of
from perdure._model.errors import StorageError
from perdure._storage.stores.items import NOT_PROVIDED, Item, Namespace
from perdure.server.bounds import Items, up_to
from perdure.server.errors import Refused
from perdure.server.failures import refusal_of
from perdure.server.routes.common import (
    Access,
    Api,
    Body,
    Limit,
    Offset,
    new_router,
    nothing,
    reply,
)
from perdure.server.wire import Json

router = new_router("Store")

Labels = Annotated[list[str], up_to(100)]


class Address(Body):
    namespace: Labels
    key: str


class NewItem(Address):
    value: Json
    index: Literal[False] | Items[str] | None = None
    ttl: Annotated[float, Field(gt=0, le=10**8, description="Minutes.")] | None = None


class ItemSearch(Body):
    namespace_prefix: Labels = Field(default_factory=list)
    filter: Json | None = None
    query: str | None = None
    limit: Limit = 10
    offset: Offset = 0
    refresh_ttl: bool | None = None


class NamespaceSearch(Body):
    prefix: Labels | None = None
    suffix: Labels | None = None
    max_depth: Limit | None = None
    limit: Limit = 100
    offset: Offset = 0


async def _scoped(api: Access, action: str, value: Json) -> Namespace:
    """Puts the real namespace in `value`. Returns the start of it that the caller never sees."""
    asked = value["namespace"] = tuple(value["namespace"] or ())
    grant = await api.caller.may("store", action, value)
    namespace = tuple(value["namespace"] or ())
    # Items have no metadata, so a filter by itself would protect none of them.
    private = grant.owner is not None or (grant.labels and namespace == asked)
    home = home_of(str(api.caller.identity)) if private else ()
    value["namespace"] = (*home, *namespace)
    return home


@contextmanager
def _checking(api: Access) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except (ValueError, TypeError) as error:  # the store's own checks, or its embedder
        raise refusal_of(error, 422, "The store", api.reader.operator) from None


def _shown(item: Item, home: Namespace) -> Json:
    return {**item.dict(), "namespace": item.namespace[len(home) :]}


@router.put("/store/items", status_code=204)
async def put_item(api: Api, given: NewItem) -> Response:
    if not given.namespace:
        raise Refused(422, "An item's namespace needs at least one label.")
    await _scoped(api, "put", value := given.model_dump())
    item = [value[key] for key in ("namespace", "key", "value", "index")]
    with _checking(api):
        await api.backend.store.aput(*item, ttl=value["ttl"] or NOT_PROVIDED)
    return nothing()


@router.get("/store/items")
async def get_item(
    api: Api, key: str, namespace: str = "", refresh_ttl: bool | None = None
) -> Response:
    """The namespace's labels are joined by dots. An item that does not exist is null."""
    value: Json = {"namespace": namespace.split(".") if namespace else (), "key": key}
    home = await _scoped(api, "get", value)
    with _checking(api):
        item = await api.backend.store.aget(
            value["namespace"], value["key"], refresh_ttl=refresh_ttl
        )
    return reply(item and _shown(item, home))


@router.delete("/store/items", status_code=204)
async def delete_item(api: Api, given: Address) -> Response:
    await _scoped(api, "delete", value := given.model_dump())
    with _checking(api):
        await api.backend.store.adelete(value["namespace"], value["key"])
    return nothing()


@router.post("/store/items/search")
async def search_items(api: Api, given: ItemSearch) -> Response:
    options = given.model_dump(exclude={"namespace_prefix"})
    home = await _scoped(api, "search", value := {**options, "namespace": given.namespace_prefix})
    with _checking(api):
        found = await api.backend.store.asearch(value["namespace"], **_taken(value, options))
    return reply({"items": [_shown(item, home) for item in found]})


@router.post("/store/namespaces")
async def list_namespaces(api: Api, given: NamespaceSearch) -> Response:
    options = given.model_dump(exclude={"prefix"})
    home = await _scoped(api, "list_namespaces", value := {**options, "namespace": given.prefix})
    options = _taken(value, options)
    options["suffix"] = tuple(options["suffix"]) if options["suffix"] else None
    options["max_depth"] = options["max_depth"] and options["max_depth"] + len(home)
    with _checking(api):
        found = await api.backend.store.alist_namespaces(prefix=value["namespace"], **options)
    return reply({"namespaces": [one[len(home) :] for one in found if len(one) > len(home)]})


def _taken(value: Json, keys: Json) -> dict[str, Any]:
    return {key: value[key] for key in keys}

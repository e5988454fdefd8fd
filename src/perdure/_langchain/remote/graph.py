"""The methods of a compiled graph, as requests of `langgraph_sdk`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NoReturn, Self
from uuid import NAMESPACE_URL, uuid5

from langchain_core.runnables import Runnable

from perdure._api.effects import effect, effect_key
from perdure._api.threads import async_driver
from perdure._drive import config_merging
from perdure._drive.questions import interrupt
from perdure._drive.scope import ambient_config, running_scope
from perdure._io.sync import SYNC, drive
from perdure._langchain.drawing import Drawing
from perdure._langchain.remote import translation
from perdure._langchain.remote.call import Call
from perdure._langchain.remote.translation import Json, RemoteException
from perdure._model import config as configs
from perdure._model.constants import CONF, CONFIG_KEY_SCOPE, INTERRUPT
from perdure._model.control import Command
from perdure._model.ports import IO
from perdure._model.snapshots import Config, GraphOutput, StateSnapshot

Headers = Mapping[str, str] | None

_CALL = "perdure_call"  # in a run's metadata: which call of which task made it
_PAGE = 100


class RemoteGraph(Runnable[Any, Any]):
    """An assistant or a graph of a server that speaks LangGraph's API, such as `perdure serve`.

    As a node, its questions become the caller's, and the caller's answers go back to it.
    """

    def __init__(
        self,
        assistant_id: str,
        /,
        *,
        url: str | None = None,
        api_key: str | None = None,
        headers: Headers = None,
        client: Any = None,
        sync_client: Any = None,
        config: Config | None = None,
        name: str | None = None,
        distributed_tracing: bool = False,
    ) -> None:
        if url is None and client is None and sync_client is None:
            raise ValueError("A RemoteGraph needs a url, a client or a sync_client.")
        if url is not None:
            try:
                from langgraph_sdk import get_client, get_sync_client
            except ModuleNotFoundError as error:
                raise ImportError("RemoteGraph needs: pip install langgraph-sdk") from error
            # Given even if it is None, or the SDK would send a key from the environment.
            client = client or get_client(url=url, api_key=api_key, headers=headers)
            sync_client = sync_client or get_sync_client(url=url, api_key=api_key, headers=headers)
        self.assistant_id, self.name, self.config = assistant_id, name or assistant_id, config
        self.client, self.sync_client = client, sync_client
        self.distributed_tracing = distributed_tracing

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        """Returns a shallow copy, with the attributes in `update` replaced."""
        twin = copy(self)
        twin.__dict__.update(update or {})
        return twin

    def with_config(self, config: Any = None, **kwargs: Any) -> Self:
        """Returns a copy that adds this config to each of its calls."""
        return self.copy({"config": config_merging.merge(self.config, config, kwargs)})

    def _sdk(self, io: IO) -> Any:
        found, name = (self.client, "client") if io.is_async else (self.sync_client, "sync_client")
        if found is None:
            raise ValueError(f"This call needs a RemoteGraph that was given a url or a {name}.")
        return found

    async def _ask(self, io: IO, method: str, *arguments: Any, **options: Any) -> Any:
        group, name = method.split(".")
        answer = getattr(getattr(self._sdk(io), group), name)(*arguments, **options)
        return await answer if io.is_async else answer

    # Running

    def _request(self, input: Any, given: Any, call: Call, options: Json) -> Json:
        config = config_merging.inherit(ambient_config(), self.config, given)
        thread_id, nested = config[CONF].get("thread_id"), CONFIG_KEY_SCOPE in config[CONF]
        if nested and thread_id is not None and "graph_id" in config[CONF]:
            # The caller runs on a server. If it is this one, that thread is busy with the caller.
            thread_id = uuid5(NAMESPACE_URL, f"{thread_id}/{self.assistant_id}")
        if self.distributed_tracing:
            from langsmith import get_current_run_tree

            if (tree := get_current_run_tree()) is not None:
                options = options | {"headers": {**tree.to_headers(), **(options["headers"] or {})}}
        return {
            "thread_id": None if thread_id is None else str(thread_id),
            "assistant_id": self.assistant_id,
            "config": translation.sendable_config(config),
            "checkpoint": None if nested else translation.checkpoint_of(config),
            "if_not_exists": "create",
            **translation.input_fields(input),
            **call.options(),
            **options,
        }

    def stream(  # type: ignore[override]
        self,
        input: Any,
        config: Any = None,
        *,
        context: Any = None,
        stream_mode: str | Sequence[str] | None = None,
        interrupt_before: Any = None,
        interrupt_after: Any = None,
        subgraphs: bool = False,
        headers: Headers = None,
        params: Any = None,
        version: str = "v1",
        **kwargs: Any,
    ) -> Iterator[Any]:
        """Yields the chunks of a run on the server.

        Other keywords go to the SDK's `runs.stream`.
        """
        call = Call(running_scope(), stream_mode or "updates", subgraphs, version)
        options = _options(context, interrupt_before, interrupt_after, headers, params, kwargs)
        for part in self._sdk(SYNC).runs.stream(**self._request(input, config, call, options)):
            yield from call.take(part.event, part.data)

    async def astream(  # type: ignore[override]
        self,
        input: Any,
        config: Any = None,
        *,
        context: Any = None,
        stream_mode: str | Sequence[str] | None = None,
        interrupt_before: Any = None,
        interrupt_after: Any = None,
        subgraphs: bool = False,
        headers: Headers = None,
        params: Any = None,
        version: str = "v1",
        **kwargs: Any,
    ) -> AsyncIterator[Any]:
        """Yields the chunks of a run on the server. The async form of `stream`."""
        call = Call(running_scope(), stream_mode or "updates", subgraphs, version)
        options = _options(context, interrupt_before, interrupt_after, headers, params, kwargs)
        request = self._request(input, config, call, options)
        async for part in self._sdk(async_driver()).runs.stream(**request):
            for chunk in call.take(part.event, part.data):
                yield chunk

    def invoke(
        self,
        input: Any,
        config: Any = None,
        *,
        context: Any = None,
        interrupt_before: Any = None,
        interrupt_after: Any = None,
        headers: Headers = None,
        params: Any = None,
        version: str = "v1",
        **kwargs: Any,
    ) -> Any:
        """Runs the graph on the server until it ends or pauses, and returns its output."""
        options = _options(context, interrupt_before, interrupt_after, headers, params, kwargs)
        return drive(self._invoke(SYNC, input, config, options, version))

    async def ainvoke(
        self,
        input: Any,
        config: Any = None,
        *,
        context: Any = None,
        interrupt_before: Any = None,
        interrupt_after: Any = None,
        headers: Headers = None,
        params: Any = None,
        version: str = "v1",
        **kwargs: Any,
    ) -> Any:
        """Runs the graph on the server, and returns its output. The async form of `invoke`."""
        options = _options(context, interrupt_before, interrupt_after, headers, params, kwargs)
        return await self._invoke(async_driver(), input, config, options, version)

    async def _invoke(self, io: IO, input: Any, config: Any, options: Json, version: str) -> Any:
        scope = running_scope()

        async def run() -> Any:
            call = Call(scope)
            return await self._run(io, call, self._request(input, config, call, options), scope)

        # An effect, so that a node that runs again for an answer does not send its input again.
        recorded = effect(run if io.is_async else lambda: drive(run()), name=self.name)
        while True:
            output = translation.with_interrupts(await recorded() if io.is_async else recorded())
            asked = output.pop(INTERRUPT, ()) if isinstance(output, dict) else ()
            if not asked or scope is None:
                break
            answers = {q.id: interrupt(q.value, response_schema=q.response_schema) for q in asked}
            input = Command(resume=answers)
        if version == "v2":
            return GraphOutput(output, asked)
        return {**output, INTERRUPT: list(asked)} if asked else output

    async def _run(self, io: IO, call: Call, request: Json, scope: Any) -> Any:
        if scope is not None and request["thread_id"] is not None:
            request["metadata"] = {**(request.get("metadata") or {}), _CALL: effect_key()}
            if (run_id := await self._begun(io, request)) is not None:
                where = (request["thread_id"], run_id)
                output = await self._ask(io, "runs.join", *where, headers=request["headers"])
                if isinstance(output, dict) and "__error__" in output:
                    raise RemoteException(output["__error__"])
                return output
        parts = self._sdk(io).runs.stream(**request)
        if io.is_async:
            async for part in parts:
                list(call.take(part.event, part.data))
        else:
            for part in parts:
                list(call.take(part.event, part.data))
        return call.output()

    async def _begun(self, io: IO, request: Json) -> str | None:
        """The run that this same call made before its process died, if there is one."""
        try:
            runs = await self._ask(
                io, "runs.list", request["thread_id"], headers=request["headers"]
            )
        except Exception as error:
            if getattr(error, "status_code", None) != 404:
                raise
            return None
        mine = (run for run in runs if run["metadata"].get(_CALL) == effect_key())
        return next(
            (r["run_id"] for r in mine if r["status"] not in ("error", "interrupted")), None
        )

    def stream_events(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises an error, since the server's events come through `stream`."""
        raise NotImplementedError("Use stream(..., stream_mode='events') for a remote's events.")

    # Describing

    def get_graph(
        self, config: Any = None, *, xray: Any = False, headers: Headers = None, params: Any = None
    ) -> Drawing:
        """Fetches the graph's nodes and edges from the server, for drawing."""
        return drive(self._graph(SYNC, xray=xray, headers=headers, params=params))

    async def aget_graph(
        self, config: Any = None, *, xray: Any = False, headers: Headers = None, params: Any = None
    ) -> Drawing:
        """Fetches the graph's nodes and edges from the server, for drawing."""
        return await self._graph(async_driver(), xray=xray, headers=headers, params=params)

    async def _graph(self, io: IO, **options: Any) -> Drawing:
        found = await self._ask(io, "assistants.get_graph", self.assistant_id, **options)
        return translation.drawing(found)

    # Threads

    def _place(self, given: Config) -> tuple[str, Json | None]:
        config = config_merging.merge(self.config, given)
        return configs.thread_id_of(config), translation.checkpoint_of(config)

    def get_state(
        self,
        config: Config,
        *,
        subgraphs: bool = False,
        headers: Headers = None,
        params: Any = None,
    ) -> StateSnapshot:
        """Fetches a snapshot of the thread that `config` names from the server."""
        return drive(self._state(SYNC, config, subgraphs=subgraphs, headers=headers, params=params))

    async def aget_state(
        self,
        config: Config,
        *,
        subgraphs: bool = False,
        headers: Headers = None,
        params: Any = None,
    ) -> StateSnapshot:
        """Fetches a snapshot of the thread that `config` names from the server.

        The async form of `get_state`.
        """
        io = async_driver()
        return await self._state(io, config, subgraphs=subgraphs, headers=headers, params=params)

    async def _state(self, io: IO, config: Config, **options: Any) -> StateSnapshot:
        found = await self._ask(io, "threads.get_state", *self._place(config), **options)
        return translation.snapshot(found)

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Json | None = None,
        before: Config | None = None,
        limit: int | None = None,
        headers: Headers = None,
        params: Any = None,
    ) -> Iterator[StateSnapshot]:
        """Yields the thread's snapshots from the server, newest first."""
        options = {"metadata": filter, "headers": headers, "params": params}
        yield from drive(self._history(SYNC, config, before, limit, options))

    async def aget_state_history(
        self,
        config: Config,
        *,
        filter: Json | None = None,
        before: Config | None = None,
        limit: int | None = None,
        headers: Headers = None,
        params: Any = None,
    ) -> AsyncIterator[StateSnapshot]:
        """Yields the thread's snapshots from the server, newest first.

        The async form of `get_state_history`.
        """
        options = {"metadata": filter, "headers": headers, "params": params}
        for found in await self._history(async_driver(), config, before, limit, options):
            yield found

    async def _history(
        self, io: IO, config: Config, before: Config | None, limit: int | None, options: Json
    ) -> list[StateSnapshot]:
        thread_id, checkpoint = self._place(config)
        found: list[StateSnapshot] = []
        while (size := _PAGE if limit is None else min(_PAGE, limit - len(found))) > 0:
            older = translation.checkpoint_of(found[-1].config if found else before)
            paging = {"limit": size, "before": older, "checkpoint": checkpoint}
            page = await self._ask(io, "threads.get_history", thread_id, **paging, **options)
            found += map(translation.snapshot, page)
            if len(page) < size:
                break
        return found

    def update_state(
        self,
        config: Config,
        values: Any,
        as_node: str | None = None,
        *,
        headers: Headers = None,
        params: Any = None,
    ) -> Any:
        """Edits the thread's state on the server, and returns the new checkpoint's config."""
        options = {"as_node": as_node, "headers": headers, "params": params}
        return drive(self._update(SYNC, config, values, options))

    async def aupdate_state(
        self,
        config: Config,
        values: Any,
        as_node: str | None = None,
        *,
        headers: Headers = None,
        params: Any = None,
    ) -> Any:
        """Edits the thread's state on the server, and returns the new checkpoint's config.

        The async form of `update_state`.
        """
        options = {"as_node": as_node, "headers": headers, "params": params}
        return await self._update(async_driver(), config, values, options)

    async def _update(self, io: IO, config: Config, values: Any, options: Json) -> Any:
        id, at = self._place(config)
        done = await self._ask(io, "threads.update_state", id, values, checkpoint=at, **options)
        return translation.config_at(done["checkpoint"])

    def bulk_update_state(self, config: Config, updates: Any) -> NoReturn:
        """Raises `NotImplementedError`, since the HTTP API has no route for it."""
        raise NotImplementedError("The API has no route for that. Call update_state for each.")

    async def abulk_update_state(self, config: Config, updates: Any) -> NoReturn:
        """Raises `NotImplementedError`, since the HTTP API has no route for it.

        The async form of `bulk_update_state`.
        """
        self.bulk_update_state(config, updates)


def _options(context: Any, before: Any, after: Any, headers: Any, params: Any, more: Json) -> Json:
    breakpoints = {"interrupt_before": before, "interrupt_after": after}
    return {"context": context, **breakpoints, "headers": headers, "params": params, **more}

"""The compiled graph: what `StateGraph.compile` and `@entrypoint` return."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from copy import copy
from operator import is_
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

from perdure._api import calls, hook
from perdure._api.calls import Modes
from perdure._api.describing import Describing
from perdure._api.nodes import PregelNode
from perdure._api.runnable import RunnableMethods
from perdure._api.threads import ThreadMethods
from perdure._drive import config_merging
from perdure._drive.options import NO_OPTIONS, RunOptions
from perdure._drive.run import Run
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive, drive_stream
from perdure._model.constants import START
from perdure._model.generics import ContextT, InputT, OutputT, StateT
from perdure._model.records import Durability
from perdure._model.runtime import RunControl
from perdure._model.snapshots import Config
from perdure._plan.plan import Plan, View

if TYPE_CHECKING:
    from perdure._api.builder import StateGraph
    from perdure._drive.questions import When
    from perdure._model.budgets import Budget
    from perdure._threads.handles import RunHandle
    from perdure._threads.starting import IfBusy

Breakpoints = Literal["*"] | Sequence[str]

_UNSET = (None,) * 7  # the first fields of `RunOptions`, which are `invoke`'s keywords


class Pregel(
    ThreadMethods, Describing, RunnableMethods, Generic[StateT, ContextT, InputT, OutputT]
):
    """A runnable graph. `checkpointer`, `store`, `cache` and `name` may be assigned later."""

    _is_graph = True

    config: dict[str, Any] | None = None
    stream_mode: Modes = "updates"
    step_timeout: float | None = None

    def __init__(
        self,
        *,
        plan: Plan | None = None,
        checkpointer: Any = None,
        store: Any = None,
        cache: Any = None,
        interrupt_before_nodes: Breakpoints = (),
        interrupt_after_nodes: Breakpoints = (),
        debug: bool = False,
        budget: Budget | None = None,
        record: bool | None = None,
        **by_hand: Any,
    ) -> None:
        if plan is None or by_hand:
            from perdure._api.protocol import refuse_building_by_hand

            refuse_building_by_hand()
        self._plan = plan
        self.name: str = plan.name or "LangGraph"
        self.checkpointer = calls.checked_saver(checkpointer)
        self.store = store
        self.cache = cache
        calls.lend_key(checkpointer, store, cache)
        self.interrupt_before_nodes = calls.checked_breakpoints(plan, interrupt_before_nodes)
        self.interrupt_after_nodes = calls.checked_breakpoints(plan, interrupt_after_nodes)
        self.debug = debug
        self.budget = budget and calls.checked_budget(budget)
        if not isinstance(record, bool | None):
            raise TypeError(f"record must be True or False, not {record!r:.100}.")
        self.record = record
        self.context_schema = plan.context_schema
        self.channels: dict[str, Any] = {}

    def invoke(
        self,
        input: Any,
        config: Config | None = None,
        *,
        context: Any = None,
        stream_mode: Modes = "values",
        print_mode: Modes = (),
        output_keys: str | Sequence[str] | None = None,
        interrupt_before: Breakpoints | None = None,
        interrupt_after: Breakpoints | None = None,
        durability: Durability | None = None,
        control: RunControl | None = None,
        user_id: str | None = None,
        budget: Budget | None = None,
        version: Literal["v1", "v2"] = "v1",
        **kwargs: Any,
    ) -> Any:
        """Run to the end or to a pause, and return the output.

        `input` starts a turn; None continues the thread, and a `Command` answers or redirects
        it. At a pause the output has the questions under "__interrupt__". Any other
        `stream_mode` than "values" returns that stream as a list.

        The first `user_id` to use a thread owns it, and others get `PermissionError`. A call
        without one is the operator's. `budget` pauses the run once it is spent.
        """
        options = (context, interrupt_before, interrupt_after, durability, control, budget, user_id)
        if type(self).stream is not _STREAM:
            call = calls.Streamed(options, stream_mode, print_mode, output_keys, version, kwargs)
            call.chunks.extend(self.stream(input, config, **call.keywords))
            return call.result()
        run = self._run(SYNC, config, output_keys, self._plan.output, options, kwargs)
        take = self._collector(run, stream_mode, print_mode, version, kwargs)
        if take is None:
            drive(run.execute(input))
            return calls.result(run, version)
        chunks = list(drive_stream(run.execute(input), take))
        return calls.result(run, version) if stream_mode == "values" else chunks

    async def ainvoke(
        self,
        input: Any,
        config: Config | None = None,
        *,
        context: Any = None,
        stream_mode: Modes = "values",
        print_mode: Modes = (),
        output_keys: str | Sequence[str] | None = None,
        interrupt_before: Breakpoints | None = None,
        interrupt_after: Breakpoints | None = None,
        durability: Durability | None = None,
        control: RunControl | None = None,
        user_id: str | None = None,
        budget: Budget | None = None,
        version: Literal["v1", "v2"] = "v1",
        **kwargs: Any,
    ) -> Any:
        """Run to the end or to a pause, and return the output. The async form of `invoke`."""
        from perdure._io import aio

        options = (context, interrupt_before, interrupt_after, durability, control, budget, user_id)
        if type(self).astream is not _ASTREAM:
            call = calls.Streamed(options, stream_mode, print_mode, output_keys, version, kwargs)
            async for chunk in self.astream(input, config, **call.keywords):
                call.chunks.append(chunk)
            return call.result()
        run = self._run(aio.ASYNC, config, output_keys, self._plan.output, options, kwargs)
        take = self._collector(run, stream_mode, print_mode, version, kwargs)
        if take is None:
            await run.execute(input)
            return calls.result(run, version)
        chunks = [chunk async for chunk in aio.drive_stream(run.execute(input), take)]
        return calls.result(run, version) if stream_mode == "values" else chunks

    def stream(
        self,
        input: Any,
        config: Config | None = None,
        *,
        context: Any = None,
        stream_mode: Modes | None = None,
        print_mode: Modes = (),
        output_keys: str | Sequence[str] | None = None,
        interrupt_before: Breakpoints | None = None,
        interrupt_after: Breakpoints | None = None,
        durability: Durability | None = None,
        control: RunControl | None = None,
        user_id: str | None = None,
        budget: Budget | None = None,
        subgraphs: bool = False,
        debug: bool | None = None,
        version: Literal["v1", "v2"] = "v1",
        **kwargs: Any,
    ) -> Iterator[Any]:
        """Like `invoke`, but yield chunks as the run goes. It advances only as they are taken.

        A list of modes yields (mode, payload), and `subgraphs` puts the namespace in front.
        """
        options = (context, interrupt_before, interrupt_after, durability, control, budget, user_id)
        run = self._run(SYNC, config, output_keys, self._plan.state, options, kwargs)
        take = self._streamer(run, stream_mode, print_mode, subgraphs, debug, version)
        yield from drive_stream(run.execute(input), take)

    async def astream(
        self,
        input: Any,
        config: Config | None = None,
        *,
        context: Any = None,
        stream_mode: Modes | None = None,
        print_mode: Modes = (),
        output_keys: str | Sequence[str] | None = None,
        interrupt_before: Breakpoints | None = None,
        interrupt_after: Breakpoints | None = None,
        durability: Durability | None = None,
        control: RunControl | None = None,
        user_id: str | None = None,
        budget: Budget | None = None,
        subgraphs: bool = False,
        debug: bool | None = None,
        version: Literal["v1", "v2"] = "v1",
        **kwargs: Any,
    ) -> AsyncIterator[Any]:
        """Runs the graph, and yields chunks as it goes. The async form of `stream`."""
        from perdure._io import aio

        options = (context, interrupt_before, interrupt_after, durability, control, budget, user_id)
        run = self._run(aio.ASYNC, config, output_keys, self._plan.state, options, kwargs)
        take = self._streamer(run, stream_mode, print_mode, subgraphs, debug, version)
        async with aclosing(aio.drive_stream(run.execute(input), take)) as chunks:
            async for chunk in chunks:
                yield chunk

    def start(
        self,
        input: Any,
        config: Config | None = None,
        *,
        user_id: str | None = None,
        context: Any = None,
        delay: When | None = None,
        key: str | None = None,
        if_busy: IfBusy = "enqueue",
    ) -> RunHandle[Any]:
        """Commit a run for any worker to perform, and return its handle.

        Without a `thread_id` it gets a new thread. `delay` is seconds, a timedelta or a datetime.
        For one graph and user, the same `key` gives the same run. If the thread has unfinished
        work, "enqueue" waits for that, "reject" raises `ThreadBusyError`, and "interrupt"
        cancels it.
        """
        from perdure._threads import starting

        order = starting.Order(user_id, context, delay, starting.key_in_task(key), if_busy)
        return starting.start(self, input, config, order)

    async def astart(
        self,
        input: Any,
        config: Config | None = None,
        *,
        user_id: str | None = None,
        context: Any = None,
        delay: When | None = None,
        key: str | None = None,
        if_busy: IfBusy = "enqueue",
    ) -> RunHandle[Any]:
        """Commits a run for a worker, and returns its handle. The async form of `start`."""
        from perdure._io.aio import ASYNC
        from perdure._threads import starting

        order = starting.Order(user_id, context, delay, starting.key_in_task(key), if_busy)
        return await ASYNC.blocking(starting.start, self, input, config, order)

    def _run(
        self,
        io: Driver,
        config: Config | None,
        output_keys: str | Sequence[str] | None,
        view: View,
        options: tuple[Any, ...],
        legacy: dict[str, Any],
    ) -> Run:
        if invoked := legacy.get(calls.Streamed.KEYWORD):
            view = self._plan.output
        if output_keys is not None:
            view = calls.view_of(self._plan, output_keys)
        given = NO_OPTIONS if all(map(is_, options, _UNSET)) else RunOptions(*options)
        if legacy:
            given = calls.with_legacy(given, legacy)
        run = calls.new_run(self, io, config, given, view)
        if invoked:
            invoked.run = run
        return run

    def _streamer(
        self,
        run: Run,
        modes: Modes | None,
        printed: Modes,
        subgraphs: bool,
        debug: bool | None,
        version: str,
    ) -> Any:
        if modes is None:
            modes = self.stream_mode if run.caller is None else "values"
        if self.debug if debug is None else debug:
            printed = ["updates", "values"]
        return calls.open_stream(run, modes, printed, subgraphs, version)

    def _collector(
        self, run: Run, modes: Modes, printed: Modes, version: str, kwargs: dict[str, Any]
    ) -> Any:
        """What takes the chunks of an `invoke`, or None if it needs no stream."""
        if modes == "values" and not (printed or self.debug or kwargs.get("debug")):
            if version != "v1":
                calls.one_of("version", version, ("v1", "v2"))
            if run.caller is not None:
                calls.listen(run, None)
            return None
        subgraphs = kwargs.get("subgraphs", False)
        return self._streamer(run, modes, printed, subgraphs, kwargs.get("debug"), version)

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        """Returns a shallow copy of the graph, with the attributes in `update` replaced."""
        twin = copy(self)
        twin.__dict__.update(update or {})
        return twin

    def with_config(self, config: Config | None = None, **kwargs: Any) -> Self:
        """A copy whose calls start from this config."""
        hook.notice_langchain()
        return self.copy({"config": config_merging.merge(self.config, config, kwargs)})

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        """The graph's name, as tracers and `add_node(graph)` use it."""
        return (name or self.name) + (suffix or "")

    @property
    def nodes(self) -> dict[str, PregelNode]:
        """The graph's nodes by name. `nodes[name].invoke(state)` runs one alone, for a test."""
        return {name: PregelNode(node, self) for name, node in self._plan.nodes.items()}

    @property
    def input_channels(self) -> str:
        """The name of the channel that takes a call's input."""
        return START

    @property
    def output_channels(self) -> str | list[str]:
        """The state keys that `invoke` returns."""
        return _keys(self._plan.output)

    @property
    def stream_channels(self) -> str | list[str]:
        """The state keys that a stream shows."""
        return _keys(self._plan.state)

    @property
    def stream_channels_list(self) -> list[str]:
        """The state keys that a stream shows, always as a list."""
        return list(self._plan.state.keys)

    stream_channels_asis = stream_channels

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forget the cached results of these nodes, or of all."""
        namespaces = self._cached(nodes)
        self.cache.clear(namespaces)

    async def aclear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forget the cached results of these nodes, or of all. The async form of `clear_cache`."""
        namespaces = self._cached(nodes)
        await self.cache.aclear(namespaces)

    def _cached(self, names: Sequence[str] | None) -> list[tuple[str, ...]]:
        from perdure._drive.caching import namespace

        if self.cache is None:
            raise ValueError("No cache is set for this graph. Compile it with cache=...")
        nodes = self._plan.nodes
        listed = [names] if isinstance(names, str) else names or nodes
        return [namespace(nodes[calls.one_of("node", name, list(nodes))]) for name in listed]

    def validate(self) -> Self:
        """A compiled graph has been checked already."""
        return self

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, AnyGraph]]:
        """The subgraphs that are nodes or that nodes name, by their path of node names."""
        for name, node in self._plan.nodes.items():
            if node.subgraph is None:
                continue
            inner = node.subgraph.get_subgraphs(recurse=True) if recurse else ()
            for path, graph in [(name, node.subgraph), *((f"{name}|{n}", g) for n, g in inner)]:
                if namespace in (None, path):
                    yield path, graph

    async def aget_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> AsyncIterator[tuple[str, AnyGraph]]:
        """The subgraphs that are nodes or that nodes name, by their path of node names.

        The async form of `get_subgraphs`.
        """
        for found in self.get_subgraphs(namespace=namespace, recurse=recurse):
            yield found


_STREAM, _ASTREAM = Pregel.stream, Pregel.astream


def _keys(view: View) -> str | list[str]:
    return view.keys[0] if view.bare else list(view.keys)


class CompiledStateGraph(Pregel[StateT, ContextT, InputT, OutputT]):
    """The graph that `StateGraph.compile` returns. Run it with `invoke`, `stream` or `start`."""

    builder: StateGraph[StateT, ContextT, InputT, OutputT]


AnyGraph = Pregel[Any, Any, Any, Any]

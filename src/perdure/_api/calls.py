"""Turns the arguments of `invoke` and `stream` into a run, and a run's results into theirs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perdure._api import hook
from perdure._drive import config_merging, guests
from perdure._drive.opening import coerce_context
from perdure._drive.options import NO_OPTIONS, GraphSetup, RunOptions
from perdure._drive.run import Run, RunState
from perdure._drive.scope import TaskScope, ambient_config, scope_of
from perdure._drive.stream_buffers import MODES, Chunk, StreamBuffer, StreamFanout
from perdure._io.driver import Driver
from perdure._model import config as configs
from perdure._model import foreign
from perdure._model.constants import (
    CONF,
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_SCOPE,
    INTERRUPT,
)
from perdure._model.deprecation import deprecated
from perdure._model.errors import MixedRuntimesError, nearest
from perdure._model.limits import Limit, Limits
from perdure._model.ports import Log
from perdure._model.snapshots import Config, GraphOutput
from perdure._plan.plan import Plan, View

if TYPE_CHECKING:
    from perdure._api.graph import AnyGraph

Modes = str | Sequence[str]

MAX_USER_ID = 512
DURABILITIES = ("sync", "async", "exit")


def checked_saver(checkpointer: Any) -> Any:
    """Returns a saver, a bool or None as it is, and raises `TypeError` for anything else."""
    is_saver = not isinstance(checkpointer, type) and hasattr(checkpointer, "get_tuple")
    if checkpointer is None or isinstance(checkpointer, bool) or is_saver:
        return checkpointer
    raise TypeError(
        f"Invalid checkpointer provided: {checkpointer!r:.100}. Pass a saver such as "
        "InMemorySaver() or connect('app.db'), or True, False or None. "
        "`from_conn_string` returns a context manager: use it in a `with`."
    )


def log_of(saver: Any, config: Config) -> Log:
    # Asked of the class, since a wrapper may forward unknown attributes to one of our savers.
    if hasattr(type(saver), "_as_log") and (log := saver._as_log()) is not None:
        return log  # type: ignore[no-any-return]
    from perdure._storage.interop.adapter import SaverLog

    return SaverLog(checked_saver(saver), config[CONF])


def resolve(graph: AnyGraph, given: Config | None) -> tuple[dict[str, Any], TaskScope | None, Any]:
    """The call's whole config, the task that it is a subgraph call of, and its saver."""
    hook.notice_langchain()
    config = config_merging.inherit(ambient_config(), graph.config, given)
    located = config[CONF]
    caller = scope_of(config) if located else None
    saver = located.get(CONFIG_KEY_CHECKPOINTER) or graph.checkpointer
    if caller is not None:
        if graph.checkpointer is not False and caller.run.setup.saver is not None:
            saver = caller.run.setup.saver
        if located.get("thread_id") != caller.run.config[CONF].get("thread_id"):
            # The caller's config with another thread in it: a run of its own.
            for key in (CONFIG_KEY_SCOPE, *configs.COORDINATES[1:]):
                located.pop(key, None)
            caller, saver = None, graph.checkpointer if _is_saver(graph.checkpointer) else saver
    elif located and foreign.is_their_task(located):
        if _is_saver(graph.checkpointer):
            raise MixedRuntimesError(
                f"Graph {graph.name!r} has a checkpointer, and runs in a graph of LangGraph's "
                "without a thread_id of its own"
            )
        saver = None  # the one in the config holds LangGraph's thread
    return config, caller, None if graph.checkpointer is False else saver


def _is_saver(checkpointer: Any) -> bool:
    return checkpointer is not None and not isinstance(checkpointer, bool)


def lend_key(saver: Any, *others: Any) -> None:
    """So that a store or a cache without a key does not show what the saver encrypts."""
    for other in others:
        if hasattr(type(other), "_borrow_key"):
            other._borrow_key(getattr(saver, "serde", None))


def new_run(
    graph: AnyGraph,
    io: Driver,
    given: Config | None,
    options: RunOptions = NO_OPTIONS,
    view: View | None = None,
) -> Run:
    """The one way to make a run. It shows the graph's whole state, unless given another `view`."""
    config, caller, saver = resolve(graph, given)
    outer = config[CONF].get(CONFIG_KEY_RUNTIME) if config[CONF] else None
    setup = _setup(graph, config, caller, saver, outer)
    if options is not NO_OPTIONS:
        options = _checked(graph._plan, options, caller)
    before, after, budget = graph.interrupt_before_nodes, graph.interrupt_after_nodes, graph.budget
    if before or after or budget or outer or caller:
        options = _with_defaults(options, graph, caller, outer)
    plan = graph._plan
    run = Run(
        plan, io, config, caller, view or plan.state, setup, options, RunState(options.control)
    )
    if "recursion_limit" in config and run.limit < 1:
        raise ValueError(f"recursion_limit must be at least 1, not {run.limit}.")
    return run


def _setup(
    graph: AnyGraph, config: Config, caller: TaskScope | None, saver: Any, outer: Any
) -> GraphSetup:
    store = graph.store if outer is None or outer.store is None else outer.store
    cache, log, own = graph.cache, None, graph.checkpointer
    if caller is not None:
        saver = None if own is False else caller.run.setup.saver
        cache = cache if caller.run.setup.cache is None else caller.run.setup.cache
    elif saver is True:
        raise RuntimeError(
            "checkpointer=True cannot be used for root graphs: it borrows the caller's saver. "
            "Compile this graph with a saver, or call it from a node."
        )
    elif saver is not None:
        log = log_of(saver, config)
        if graph._plan.reach is not None and not hasattr(log, "tables"):
            raise TypeError("eager=True needs one of Perdure's savers, such as connect('app.db').")
    if store is not None or cache is not None:
        lend_key(saver, store, cache)
    saves, keeps_state = own is not False, own is True
    kept = (graph.step_timeout, graph.config, saves, keeps_state)
    return GraphSetup(graph.name, store, cache, saver, log, *kept, *_recording(graph, caller, log))


def _recording(graph: AnyGraph, caller: TaskScope | None, log: Log | None) -> tuple[bool, bool]:
    """Whether a run is recorded, and whether it may be. A graph opts out for all in it."""
    if graph.record is False or (caller is not None and not caller.run.setup.may_record):
        return False, False
    if caller is not None:
        is_kept = graph.record and caller.run.root.journal is not None
        return caller.run.setup.records or bool(is_kept), True
    if graph.record and log is not None and not hasattr(log, "records_all"):
        raise TypeError("record=True needs one of Perdure's savers, such as connect('app.db').")
    return log is not None and (graph.record or getattr(log, "records_all", False)), True


def _checked(plan: Plan, options: RunOptions, caller: TaskScope | None) -> RunOptions:
    repeatable = {
        name: checked_breakpoints(plan, nodes)
        for name in ("interrupt_before", "interrupt_after")
        if (nodes := getattr(options, name))
    }
    if options.durability is not None:
        repeatable["durability"] = one_of("durability", options.durability, DURABILITIES)
    if options.caller_id is not None:
        check_user(options.caller_id, caller and caller.run.options.user_id)
    return replace(
        options,
        **repeatable,
        context=coerce_context(plan.context_schema, options.context),
        budget=None if options.budget is None else checked_budget(options.budget),
        user_id=options.caller_id,
        budget_given=options.budget is not None,
        repeatable=repeatable,
    )


def _with_defaults(
    options: RunOptions, graph: AnyGraph, caller: TaskScope | None, outer: Any
) -> RunOptions:
    """`outer` is the `Runtime` in the call's config, as there is inside a node."""
    callers = caller.run.options if caller else NO_OPTIONS
    if (budget := options.budget or graph.budget) and callers.budget:
        from perdure._model.budgets import within

        budget = within(callers.budget, budget)
    return replace(
        options,
        interrupt_before=options.interrupt_before or graph.interrupt_before_nodes,
        interrupt_after=options.interrupt_after or graph.interrupt_after_nodes,
        budget=budget or callers.budget,
        user_id=options.user_id or callers.user_id,
        context=outer.context if outer and options.context is None else options.context,
        control=options.control or (outer and outer.control),
    )


def with_legacy(options: RunOptions, keywords: dict[str, Any]) -> RunOptions:
    """Runnables pass on their keywords, so unknown ones are ignored."""
    if (during := keywords.get("checkpoint_during")) is None:
        return options
    deprecated("checkpoint_during", "durability", depth=2)
    if options.durability is not None:
        raise ValueError("Pass `durability` alone, without the deprecated `checkpoint_during`.")
    return replace(options, durability="async" if during else "exit")


def check_user(user_id: Any, callers: Any) -> None:
    if not isinstance(user_id, str) or not 0 < len(user_id) <= MAX_USER_ID:
        raise ValueError(
            f"user_id must be text of 1 to {MAX_USER_ID} characters, not {user_id!r:.100}."
        )
    if callers not in (None, user_id):
        raise PermissionError(
            f"A subgraph runs as its caller's user, {callers!r}, and not as {user_id!r}. "
            "Leave user_id out, or give the call a thread_id of its own."
        )


def checked_budget(budget: Any) -> Any:
    from perdure._model.budgets import Budget

    if not isinstance(budget, Budget):
        raise TypeError(f"budget must be a perdure.durable.Budget, not {budget!r:.100}.")
    if budget.tokens is not None or budget.cost is not None:
        hook.langchain()  # which counts them
    return budget


def checked_limits(given: Limits) -> tuple[Limit, ...]:
    listed = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if given is not None and not all(isinstance(one, Limit) for one in listed):
        raise TypeError(f"limit must be a perdure.durable.Limit or a list, not {given!r:.100}.")
    limits = tuple({one.name: one for one in listed if isinstance(one, Limit)}.values())
    if any(limit.tokens or limit.cost for limit in limits):
        hook.langchain()  # which counts them
    return limits


def one_of(argument: str, given: Any, allowed: Sequence[str]) -> Any:
    if given not in allowed:
        raise ValueError(f"Unknown {argument} {given!r}. {nearest(given, allowed)}")
    return given


def checked_breakpoints(plan: Plan, given: Any) -> Any:
    if given == "*":
        return given
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in plan.nodes:
            raise ValueError(f"Interrupt node `{name}` not found. {nearest(name, plan.nodes)}")
    return names


def view_of(plan: Plan, output_keys: str | Sequence[str]) -> View:
    keys = (output_keys,) if isinstance(output_keys, str) else tuple(output_keys)
    for key in keys:
        one_of("output key", key, sorted(plan.writable))
    return View(keys, bare=isinstance(output_keys, str))


def listen(run: Run, buffer: StreamBuffer | None) -> None:
    """Let `buffer`, and the streams of enclosing graphs that asked for subgraphs, hear `run`."""
    outer = run.caller.run.fanout if run.caller else None
    if buffer is not None or (outer is not None and any(o.subgraphs for o in outer.buffers)):
        run.fanout = StreamFanout(buffer, outer, run.io)
        run.modes = run.fanout.modes
        if not run.modes.isdisjoint(("messages", "tools")):
            hook.langchain()


def result(run: Run, version: str) -> Any:
    output = run.output()
    if run.state.interrupts and foreign.is_their_task(run.config[CONF]):
        raise MixedRuntimesError(f"Graph {run.setup.name!r} paused in a graph of LangGraph's")
    if version != "v1":
        value = None if run.is_guest else _typed(run.plan.output, output)
        return GraphOutput(value, run.questions())
    if not (run.state.interrupts and (asked := run.questions())):
        return output
    return {**(output if isinstance(output, dict) else {}), INTERRUPT: list(asked)}


class Streamed:
    """An `invoke` that goes through `stream`, because a tracer or a subclass has wrapped that."""

    KEYWORD = "_invoked"  # by which `stream` finds it, and hands it the run
    _OPTIONS = ("context", "interrupt_before", "interrupt_after", "durability", "control")

    def __init__(
        self, options: Any, modes: Modes, printed: Modes, keys: Any, version: str, rest: Any
    ) -> None:
        named = zip((*self._OPTIONS, "budget", "user_id"), options, strict=True)
        self.keywords = {name: value for name, value in named if value is not None} | rest
        self.keywords.update(stream_mode=modes, print_mode=printed, output_keys=keys)
        self.keywords |= {"version": version, self.KEYWORD: self}
        self.chunks: deque[Any] = deque(maxlen=1 if modes == "values" else None)
        self.run: Run | None = None

    def result(self) -> Any:
        if self.chunks.maxlen is None:
            return list(self.chunks)
        if self.run is None:  # the wrapper has made its own chunks
            return self.chunks[-1] if self.chunks else None
        return result(self.run, self.keywords["version"])


def _typed(view: View, values: Any) -> Any:
    return view.construct(values) if view.construct and isinstance(values, dict) else values


def open_stream(
    run: Run, stream_mode: Modes, print_mode: Modes, subgraphs: bool, version: str
) -> Callable[[], Iterator[Any]]:
    """Attach a stream to `run`. Returns what takes its waiting chunks, in the caller's shape."""
    wanted, printed = _modes(stream_mode), _modes(print_mode)
    one_of("version", version, ("v1", "v2"))
    buffer = StreamBuffer(wanted | printed, subgraphs, run.plan.is_entrypoint)
    listen(run, buffer)
    plan, depth = run.plan, 0 if run.caller is None else None
    with_mode = isinstance(stream_mode, list)

    def shape(chunk: Chunk) -> Iterator[Any]:
        ns, mode, payload = chunk
        if mode in printed:
            print(f"[{mode}]", *([f"[graph={ns}]"] if subgraphs and ns else []), repr(payload))
        if mode not in wanted:
            return
        if is_guest := run.is_guest:
            if (theirs := guests.chunk(run, chunk)) is None:
                return
            chunk, payload = theirs, theirs[2]
        if version == "v2":
            yield _part(plan, chunk, own=len(ns) == depth and not is_guest)
        elif subgraphs:
            yield chunk if with_mode else (ns, payload)
        else:
            yield (mode, payload) if with_mode else payload

    return lambda: buffer.take(shape)


def _modes(given: Modes) -> frozenset[str]:
    modes = [given] if isinstance(given, str) else given
    return frozenset(one_of("stream mode", mode, MODES) for mode in modes)


def _part(plan: Plan, chunk: Chunk, own: bool) -> dict[str, Any]:
    """A chunk in version 2. The graph's `own` values come as its schema's type."""
    ns, mode, data = chunk
    part = {"type": mode, "ns": ns, "data": data}
    if mode == "values":
        part["interrupts"] = ()
        if isinstance(data, dict):
            values = {key: value for key, value in data.items() if key != INTERRUPT}
            part["data"] = _typed(plan.output, values) if own else values
            part["interrupts"] = data.get(INTERRUPT, ())
    elif own and mode == "checkpoints":
        part["data"] = _typed_checkpoint(plan, data)
    elif own and mode == "debug" and data["type"] == "checkpoint":
        part["data"] = {**data, "payload": _typed_checkpoint(plan, data["payload"])}
    return part


def _typed_checkpoint(plan: Plan, payload: dict[str, Any]) -> dict[str, Any]:
    if plan.entry in payload["next"]:  # the input is not in the values yet
        return payload
    return {**payload, "values": _typed(plan.state, payload["values"])}

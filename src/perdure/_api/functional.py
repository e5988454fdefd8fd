"""The functional API: an entrypoint is a graph of one node, and a task is a child of its caller."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    get_args,
    get_origin,
    overload,
)
from weakref import WeakSet

from perdure._api.calls import checked_limits
from perdure._api.graph import AnyGraph, Pregel
from perdure._api.threads import async_driver
from perdure._drive import caching, children
from perdure._drive.scope import TaskScope, current_scope
from perdure._io.driver import Driver
from perdure._io.sync import SYNC
from perdure._model.channels import LastValue
from perdure._model.constants import END, PREVIOUS, START
from perdure._model.deprecation import (
    LangGraphDeprecatedSinceV10,
    ignored_arguments,
    renamed_argument,
)
from perdure._model.generics import ContextT
from perdure._model.hints import signature_of
from perdure._model.limits import Limits
from perdure._model.policies import CachePolicy, RetryPolicy, Timeout, TimeoutPolicy, retry_policies
from perdure._model.records import Write
from perdure._plan.actions import action_of, hints_of, name_of
from perdure._plan.compiler import checked_timeout
from perdure._plan.plan import Node, Plan, View

if TYPE_CHECKING:
    from perdure._model.budgets import Budget

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
S = TypeVar("S")

Retries = RetryPolicy | Sequence[RetryPolicy] | None


class TaskFuture(Protocol[T_co]):
    """An asyncio future when the task was called on an event loop, otherwise a concurrent one."""

    def result(self) -> T_co: ...

    def __await__(self) -> Generator[Any, None, T_co]: ...


class TaskFunction(Generic[P, T]):
    in_this_process: ClassVar[WeakSet[TaskFunction[Any, Any]]] = WeakSet()

    def __init__(self, func: Callable[P, Any], node: Node) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.__name__ = node.name
        self._node = node
        self.in_this_process.add(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]:
        caller = current_scope(f"the task {self._node.name!r}")
        future: TaskFuture[T] = children.start(
            caller, self._driver(caller), self._node, args, kwargs
        )
        return future

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _driver(self, caller: TaskScope) -> Driver:
        asyncio = sys.modules.get("asyncio")
        on_loop = asyncio is not None and asyncio._get_running_loop() is not None
        is_async = self._node.action is not None and self._node.action.func is None
        return async_driver() if on_loop and (caller.io.is_async or is_async) else SYNC

    def clear_cache(self, cache: Any) -> None:
        cache.clear([caching.namespace(self._node)])

    async def aclear_cache(self, cache: Any) -> None:
        await cache.aclear([caching.namespace(self._node)])


class _TaskDecorator(Protocol):
    @overload
    def __call__(self, func: Callable[P, Awaitable[T]], /) -> TaskFunction[P, T]: ...
    @overload
    def __call__(self, func: Callable[P, T], /) -> TaskFunction[P, T]: ...


@overload
def task(
    func: Callable[P, Awaitable[T]],
    /,
    *,
    name: str | None = None,
    retry_policy: Retries = None,
    cache_policy: CachePolicy | None = None,
    timeout: Timeout = None,
    limit: Limits = None,
) -> TaskFunction[P, T]: ...
@overload
def task(
    func: Callable[P, T],
    /,
    *,
    name: str | None = None,
    retry_policy: Retries = None,
    cache_policy: CachePolicy | None = None,
    timeout: Timeout = None,
    limit: Limits = None,
) -> TaskFunction[P, T]: ...
@overload
def task(
    *,
    name: str | None = None,
    retry_policy: Retries = None,
    cache_policy: CachePolicy | None = None,
    timeout: Timeout = None,
    limit: Limits = None,
) -> _TaskDecorator: ...
def task(
    func: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry_policy: Retries = None,
    cache_policy: CachePolicy | None = None,
    timeout: Timeout = None,
    limit: Limits = None,
    **legacy: Any,
) -> Any:
    """Make calls of `func` run beside their caller, return a future, and be recorded.

    When the calling node or entrypoint runs again, a call that matches a recorded one by name
    and position returns that result without running.
    """
    retry = retry_policies(renamed_argument(legacy, "retry", "retry_policy", retry_policy))
    ignored_arguments("task", legacy)
    policies = {"retry": retry, "cache": cache_policy, "limits": checked_limits(limit)}

    def decorate(func: Callable[..., Any]) -> TaskFunction[..., Any]:
        title = name or name_of(func.func if isinstance(func, functools.partial) else func)
        action = action_of(func, positional=0)
        seconds = checked_timeout(title, action, TimeoutPolicy.coerce(timeout))
        return TaskFunction(func, children.child_node(title, action, timeout=seconds, **policies))

    return decorate if func is None else decorate(func)


class entrypoint(Generic[ContextT]):
    """Make a function of one input into a graph. A parameter named `previous` gets what the
    thread's last call returned, or saved with `entrypoint.final`."""

    @dataclass(frozen=True, kw_only=True)
    class final(Generic[R, S]):
        """Return `value` to the caller, and keep `save` as the next call's `previous`."""

        value: R
        save: S

    def __init__(
        self,
        checkpointer: Any = None,
        store: Any = None,
        cache: Any = None,
        context_schema: type[ContextT] | None = None,
        cache_policy: CachePolicy | None = None,
        retry_policy: Retries = None,
        timeout: Timeout = None,
        *,
        name: str | None = None,
        version: str | None = None,
        budget: Budget | None = None,
        record: bool | None = None,
        **legacy: Any,
    ) -> None:
        if inspect.isfunction(checkpointer):
            raise TypeError("Write @entrypoint(), with parentheses.")
        self.checkpointer, self.store, self.cache = checkpointer, store, cache
        self.context_schema = renamed_argument(
            legacy, "config_schema", "context_schema", context_schema, LangGraphDeprecatedSinceV10
        )
        self.name, self.version, self.budget, self.record = name, version, budget, record
        self.cache_policy = cache_policy
        self.retry_policy = renamed_argument(legacy, "retry", "retry_policy", retry_policy)
        self.timeout = TimeoutPolicy.coerce(timeout)
        ignored_arguments("entrypoint", legacy)

    def __call__(self, func: Callable[..., Any]) -> AnyGraph:
        if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
            raise NotImplementedError(
                "Generators are not supported in the Functional API. To stream from an "
                "entrypoint, call get_stream_writer() or take a `writer` parameter."
            )
        first = next(iter(signature_of(func).parameters), None)
        if first is None:
            raise ValueError("Entrypoint function must have at least one parameter, for its input.")
        name, action, hints = name_of(func), action_of(func), hints_of(func)
        node = Node(
            name,
            action,
            triggers=(START,),
            retry=retry_policies(self.retry_policy),
            cache=self.cache_policy,
            timeout=checked_timeout(name, action, self.timeout),
            writes_of=_final_writes,
        )
        output, saved = _result_types(hints.get("return", Any))
        plan = Plan(
            name=self.name,
            version=None if self.version is None else str(self.version),
            nodes={name: node},
            entry=name,
            state=View((END,), bare=True),
            output=View((END,), bare=True),
            writable=frozenset((END, PREVIOUS)),
            context_schema=self.context_schema,
            input_type=hints.get(first, Any),
            output_type=output,
            is_entrypoint=True,
        )
        graph: AnyGraph = Pregel(
            plan=plan,
            checkpointer=self.checkpointer,
            store=self.store,
            cache=self.cache,
            budget=self.budget,
            record=self.record,
        )
        graph.channels = {END: LastValue(output, END), PREVIOUS: LastValue(saved, PREVIOUS)}
        return graph


def _final_writes(returned: Any) -> list[Write]:
    if isinstance(returned, entrypoint.final):
        return [(END, returned.value), (PREVIOUS, returned.save)]
    return [(END, returned), (PREVIOUS, returned)]


def _result_types(returns: Any) -> tuple[Any, ...]:
    """The types of the value that is returned, and of the one that is saved."""
    if returns is entrypoint.final:
        return Any, Any
    return get_args(returns) if get_origin(returns) is entrypoint.final else (returns, returns)

"""Has LangChain's models and tools ask a stand-in before they do anything.

A callback can see such a call but not answer it, so the first `standing_in` wraps the methods that
make them. Outside its blocks, the wrappers only pass calls on.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from inspect import iscoroutinefunction
from typing import Any

from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.messages import ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult, Generation, LLMResult
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _format_output

from perdure._api import hook
from perdure._api.threads import async_driver
from perdure._drive import plain_threads
from perdure._drive.outside import STAND_IN, StandIn, answers_models, stand_in_of, watched_scope
from perdure._drive.scope import TaskScope, running_scope
from perdure._io.sync import SYNC, drive
from perdure._langchain.model_call.recording import tool_crossing
from perdure._langchain.tools.results import with_update
from perdure._model.control import Command
from perdure._model.crossings import Crossing, GivenUp, Make

# Asks the stand-in. Its second argument makes the real call, with the wrapped method's arguments.
Ask = Callable[[Crossing, Make], Any]


@contextmanager
def standing_in(stand_in: StandIn) -> Iterator[None]:
    """For the graphs that run inside the block."""
    _wrap_methods()
    token, scope = STAND_IN.set(stand_in), running_scope()
    if scope is not None:
        scope.run.state.stand_in = stand_in
    try:
        yield
    finally:
        STAND_IN.reset(token)
        if scope is not None:
            scope.run.state.stand_in = STAND_IN.get()


@cache
def _wrap_methods() -> None:
    hook.langchain()
    plain_threads.watch()
    for kind, names, answer in (
        (BaseChatModel, ("_generate_with_cache", "_agenerate_with_cache"), _chat),
        (BaseLLM, ("_generate_helper", "_agenerate_helper"), _completion),
        (BaseTool, ("run", "arun"), _tool),
    ):
        for name in names:
            setattr(kind, name, _asking(getattr(kind, name), answer))
    for model in (BaseChatModel, BaseLLM):
        model.stream, model.astream = _whole(model.stream), _awhole(model.astream)  # type: ignore[method-assign]


def _asking(method: Any, answer: Any) -> Any:
    async def logic(scope: TaskScope, io: Any, args: Any, options: Any) -> Any:
        async def make() -> Any:
            made = method(*args, **options)
            return await made if iscoroutinefunction(method) else made

        stand_in: Any = stand_in_of(scope)
        return await answer(partial(stand_in.cross, scope, io), make, *args, **options)

    @wraps(method)
    def blocking(*args: Any, **options: Any) -> Any:
        if (scope := watched_scope()) is None or stand_in_of(scope) is None:
            return method(*args, **options)
        return drive(logic(scope, SYNC, args, options))

    @wraps(method)
    async def awaited(*args: Any, **options: Any) -> Any:
        if (scope := watched_scope()) is None or stand_in_of(scope) is None:
            return await method(*args, **options)
        return await logic(scope, async_driver(), args, options)

    return awaited if iscoroutinefunction(method) else blocking


def _whole(stream: Any) -> Any:
    """A stream has one chunk, so that it takes the same way as any other call."""

    @wraps(stream)
    def maybe_whole(model: Any, *args: Any, **options: Any) -> Iterator[Any]:
        try:
            if answers_models():
                yield model.invoke(*args, **options)
            else:
                yield from stream(model, *args, **options)
        except GivenUp as rest:
            yield from rest.heard
            raise

    return maybe_whole


def _awhole(astream: Any) -> Any:
    async def whole(model: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        try:
            yield await model.ainvoke(*args, **options)
        except GivenUp as rest:
            for chunk in rest.heard:
                yield chunk
            raise

    @wraps(astream)
    def maybe_whole(*args: Any, **options: Any) -> Any:
        return (whole if answers_models() else astream)(*args, **options)

    return maybe_whole


def _begun(manager: Any) -> Crossing:
    """As the task's watcher has just seen it."""
    watcher = next(one for one in manager.handlers if manager.run_id in getattr(one, "open", ()))
    return watcher.open[manager.run_id].crossing  # type: ignore[no-any-return]


async def _chat(ask: Ask, make: Make, *_: Any, **options: Any) -> Any:
    found = await ask(_begun(options["run_manager"]), make)
    if isinstance(found, ChatResult):
        return found
    return ChatResult(generations=[ChatGeneration(message=choice) for choice in found])


async def _completion(ask: Ask, make: Make, *args: Any, **_: Any) -> Any:
    if not answers_models():
        return await make()
    found = [await ask(_begun(manager), make) for manager in args[3]]
    return LLMResult(generations=[[Generation(text=text) for text in texts] for texts in found])


async def _tool(
    ask: Ask, make: Make, tool: BaseTool, tool_input: Any, *_: Any, **options: Any
) -> Any:
    given = tool._filter_injected_args(tool_input) if isinstance(tool_input, dict) else tool_input
    call_id = options.get("tool_call_id")
    crossing = tool_crossing(tool.name, given, tool.metadata)
    if crossing is None or not _fits(tool, tool_input, call_id):
        return await make()
    return _format_output(
        _for_call(await ask(crossing, make), call_id), None, call_id, tool.name, "success"
    )


def _fits(tool: BaseTool, given: Any, call_id: str | None) -> bool:
    """If not, the real call only raises the same error."""
    try:
        tool._parse_input(dict(given) if isinstance(given, dict) else given, call_id)
    except ValueError:
        return False
    return True


def _for_call(result: Any, call_id: str | None) -> Any:
    """A live model gives its calls other ids than the record has."""
    if isinstance(result, ToolMessage) and call_id not in (None, result.tool_call_id):
        return result.model_copy(update={"tool_call_id": call_id})
    update = result.update if isinstance(result, Command) else None
    if isinstance(update, dict) and isinstance(said := update.get("messages"), list) and said:
        return with_update(
            result, update | {"messages": [*said[:-1], _for_call(said[-1], call_id)]}
        )
    return result

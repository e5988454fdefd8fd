"""Makes a call under its limits: it waits for them in place, or pauses its thread."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from time import monotonic
from typing import NamedTuple, NoReturn, cast
from uuid import UUID

from perdure._drive import observer, task_config
from perdure._drive.readers import running_task
from perdure._drive.scope import TaskScope
from perdure._io.driver import CLOCK, Driver, Stopped, now
from perdure._model import http_errors
from perdure._model.control import Interrupt
from perdure._model.errors import GraphInterrupt, UnknownPriceError
from perdure._model.ids import digest
from perdure._model.limits import Limit, LimitedCall, Limiter, LongWait
from perdure._model.ports import QueueWriter
from perdure._model.records import Question

_LONGEST_HOLD = 7 * 86400.0  # seconds that a provider can ask for


class _Held(NamedTuple):
    limiter: Limiter
    call: LimitedCall


_enclosing: ContextVar[tuple[_Held, ...]] = ContextVar("perdure_limited_calls", default=())


@asynccontextmanager
async def under(
    scope: TaskScope, io: Driver, limits: Sequence[Limit]
) -> AsyncIterator[LimitedCall]:
    """The block must `begin` the call just before its code runs."""
    limiter, call = _call(scope, io, limits)
    outer, asked_at = _enclosing.get(), monotonic()
    try:
        await io.wait(admission := limiter.ask(call))
        long_wait = admission.result()
        if observer.installed is not None:
            for name in (limit.name for limit in limits):
                pauses = long_wait is not None and long_wait.name == name
                observer.installed.limit_passed(name, monotonic() - asked_at, pauses)
        if long_wait is not None:
            _pause(scope, long_wait)
        _enclosing.set((*outer, _Held(limiter, call)))
        yield call
    except Exception as error:
        note_refusal(error)
        await io.wait(_end(limiter, call))
        raise
    except BaseException:
        _end(limiter, call)
        raise
    else:
        await io.wait(_end(limiter, call))
    finally:
        _enclosing.set(outer)


def begin(call: LimitedCall) -> None:
    call.began_at = call.clock.time_ns() / 1e9


def _end(limiter: Limiter, call: LimitedCall) -> Future[None]:
    call.ended_at = call.clock.time_ns() / 1e9
    return limiter.end(call)


def _call(scope: TaskScope, io: Driver, limits: Sequence[Limit]) -> tuple[Limiter, LimitedCall]:
    root = scope.run.root
    if root.setup.log is None or root.journal is None:
        raise RuntimeError(
            f"Node {scope.top.node.name!r} runs under limit {limits[0].name!r}, which lives in the "
            "run's database, and this run has none. Compile the graph with a checkpointer."
        )
    limiter, keyed = root.setup.log.limiter, {_key(scope, limit): limit for limit in limits}
    outer = [
        held.call for held in _enclosing.get() if held.limiter is limiter and not held.call.ended_at
    ]

    def check() -> None:
        if root.state.abandoned or scope.run.state.abandoned:
            raise Stopped
        scope.run.check_may_start(scope.top.task)

    return limiter, LimitedCall(
        limits=keyed,
        lenders={key: call for call in outer for key in call.limits.keys() & keyed.keys()},
        user=scope.run.options.user_id,
        run=cast(QueueWriter, root.journal.writer).run,
        clock=CLOCK.get(),
        check=check,
        thread=threading.get_ident(),
        blocks_loop=not io.is_async and running_task() is not None,
        holds_other_slots=any(
            limit.concurrency
            for call in outer
            for key, limit in call.limits.items()
            if key not in keyed
        ),
    )


def _key(scope: TaskScope, limit: Limit) -> str:
    tenant = None
    if limit.by == "user":
        tenant = scope.run.options.user_id
    elif callable(limit.by):
        tenant = limit.by(task_config.runtime_of(scope))
        if not isinstance(tenant, str | int | UUID | None):
            raise TypeError(
                f"`by` of limit {limit.name!r} must return a tenant's id, as text, a number or a "
                f"UUID, and not {tenant!r:.100}."
            )
    return digest(repr((limit.name, None if tenant is None else str(tenant))))


def _pause(scope: TaskScope, wait: LongWait) -> NoReturn:
    until = datetime.fromtimestamp(wait.until, UTC).isoformat()
    shown = {"kind": "limit", "name": wait.name, "until": until}
    asked: Interrupt[object] = Interrupt(shown, digest(f"{scope.id}/limit"))
    question = Question(asked, f"{scope.address}#limit", "limit", now(), wait.until)
    scope.questions.asked[asked.id] = question
    raise GraphInterrupt((asked,))


def _limits_in_force() -> Iterator[tuple[Limiter, Mapping[str, Limit]]]:
    by_limiter: dict[Limiter, dict[str, Limit]] = {}
    for limiter, call in _enclosing.get():
        by_limiter.setdefault(limiter, {}).update(call.limits)
    return iter(by_limiter.items())


def is_limited() -> bool:
    return bool(_enclosing.get())


def count_model_call(model: str, tokens: int, cost: float | None) -> None:
    for limiter, limits in _limits_in_force():
        limiter.count(limits, tokens, cost or 0.0)
        for limit in (limit for limit in limits.values() if limit.cost and cost is None):
            raise UnknownPriceError(
                f"Limit {limit.name!r} limits cost, but the price of model {model!r} is unknown. "
                f"Give the graph or the agent Budget(prices={{{model!r}: (input, output)}}), in "
                "dollars per million tokens."
            )


def note_refusal(error: BaseException) -> None:
    """A provider's 429 with Retry-After holds back everyone under the limits of its call."""
    cause: BaseException | None = error
    while cause is not None and http_errors.status_of(cause) != 429:
        cause = cause.__cause__
    if cause is not None and (seconds := http_errors.asked_wait(cause)):
        for limiter, limits in _limits_in_force():
            limiter.hold_back(limits, min(seconds, _LONGEST_HOLD))

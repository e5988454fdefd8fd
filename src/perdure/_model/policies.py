"""How a node or task is retried, limited in time, cached and traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

from perdure._model import http_errors
from perdure._model.errors import NodeTimeoutError, PerdureError

KeyFuncT = TypeVar("KeyFuncT", bound=Callable[..., str | bytes], default=Callable[..., str | bytes])

# Another attempt would meet the same mistake.
_PERMANENT = (
    ArithmeticError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    PerdureError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
)
_HTTP_ERRORS = {"HTTPStatusError", "HTTPError"}  # by name, so that no client need be imported


def default_retry_on(exc: Exception) -> bool:
    """Retry lost connections, timeouts, HTTP 408, 429 and 5xx, and errors of unknown kinds."""
    if isinstance(exc, ConnectionError | NodeTimeoutError):
        return True
    if (verdict := http_errors.may_pass(exc)) is not None:
        return verdict
    if hasattr(exc, "response") and _HTTP_ERRORS & {c.__name__ for c in type(exc).__mro__}:
        return http_errors.status_of(exc) is None
    return not isinstance(exc, _PERMANENT)


class RetryPolicy(NamedTuple):
    """When to run a failed node again, and how long to wait first."""

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = (
        default_retry_on
    )


def retry_policies(given: RetryPolicy | Sequence[RetryPolicy] | None) -> tuple[RetryPolicy, ...]:
    policies = (given,) if isinstance(given, RetryPolicy) else tuple(given or ())
    if not all(isinstance(policy, RetryPolicy) for policy in policies):
        raise TypeError(f"retry_policy must be a RetryPolicy or a list of them, not {given!r}.")
    return policies


def retry_delay(
    policies: Sequence[RetryPolicy], error: Exception, attempts: int, chance: float
) -> float | None:
    """Seconds until the next attempt, or None if there is none. `chance` lies in [0, 1)."""
    policy = next((policy for policy in policies if _covers(policy.retry_on, error)), None)
    if policy is None or attempts >= policy.max_attempts:
        return None
    try:
        delay = policy.initial_interval * policy.backoff_factor ** (attempts - 1)
    except OverflowError:
        delay = policy.max_interval
    delay = max(delay, http_errors.asked_wait(error) or 0)
    return min(delay + (chance if policy.jitter else 0), policy.max_interval)


def _covers(retry_on: Any, error: Exception) -> bool:
    if isinstance(retry_on, type):
        return isinstance(error, retry_on)
    return bool(retry_on(error)) if callable(retry_on) else isinstance(error, tuple(retry_on))


@dataclass(frozen=True, slots=True, kw_only=True)
class TimeoutPolicy:
    """Limits on one attempt of an async node: in all, and between two signs of progress."""

    run_timeout: float | timedelta | None = None
    idle_timeout: float | timedelta | None = None
    refresh_on: Literal["auto", "heartbeat"] = "auto"

    @classmethod
    def coerce(cls, value: Timeout) -> TimeoutPolicy | None:
        """A policy in seconds, or None if `value` sets no limit."""
        policy = value if isinstance(value, TimeoutPolicy) else cls(run_timeout=value)
        if policy.refresh_on not in ("auto", "heartbeat"):
            raise ValueError(f"refresh_on must be 'auto' or 'heartbeat', not {policy.refresh_on!r}")
        run = _seconds("run_timeout", policy.run_timeout)
        idle = _seconds("idle_timeout", policy.idle_timeout)
        if run is None and idle is None:
            return None
        return cls(run_timeout=run, idle_timeout=idle, refresh_on=policy.refresh_on)


Timeout = float | timedelta | TimeoutPolicy | None


def _seconds(name: str, limit: float | timedelta | None) -> float | None:
    if limit is None:
        return None
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else float(limit)
    if not seconds > 0:
        raise ValueError(f"{name} must be greater than 0, not {limit!r}.")
    return seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class CachePolicy(Generic[KeyFuncT]):
    """Reuse a result for `ttl` seconds. Without `key_func`, the whole input is the key."""

    key_func: KeyFuncT | None = None
    ttl: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TracePolicy:
    """What tracers are shown in place of a node's input and output."""

    process_inputs: Callable[[Any], Any] | None = None
    process_outputs: Callable[[Any], Any] | None = None


def omit_payload(_value: Any) -> dict[str, Any]:
    """For `TracePolicy`: show nothing."""
    return {}

"""Counts and prices tokens: as the provider reports them, or else by estimate."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from operator import mul
from typing import TYPE_CHECKING, Any

from perdure._langchain.model_call.attachments import is_attachment
from perdure._model.budgets import Budget
from perdure._model.records import ModelCall

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

Prices = Mapping[str, Sequence[float]]

_as_json = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str).encode

_PER_MESSAGE = 4
_PER_ATTACHMENT = 1000  # about an image or a page. Its bytes say little.
_UNREAD = ("signature", "encrypted_content", "partial_json", "extras")  # keys of a block


def in_text(text: str) -> float:
    """Four characters of English make a token, and so does one of Chinese."""
    further_bytes = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return len(text) / 4 + further_bytes * 3 / 8


def in_data(data: Any) -> float:
    return in_text(_as_json(data))


def estimate(messages: Iterable[BaseMessage]) -> int:
    return sum(map(_in_message, messages))


def _in_message(message: BaseMessage) -> int:
    content = message.content
    size = in_text(content) if isinstance(content, str) else sum(map(_in_block, content))
    for call in vars(message).get("tool_calls", ()):  # pydantic is slow to say that it has none
        size += in_data([call["name"], call["args"]])
    return math.ceil(size) + _PER_MESSAGE


def _in_block(block: Any) -> float:
    if not isinstance(block, dict):
        return in_text(str(block))
    if is_attachment(block):
        return _PER_ATTACHMENT
    if block.get("type") == "text":
        return in_text(str(block.get("text")))
    if block.get("type") in ("tool_use", "tool_call", "function_call"):  # counted as a call
        return 0
    return in_data({key: value for key, value in block.items() if key not in _UNREAD})


def reported(model: str, reply: Any, about: Mapping[str, Any]) -> ModelCall | None:
    """The usage that came with `reply`, whose metadata is `about`."""
    usage = getattr(reply, "usage_metadata", None)
    if not usage and isinstance(older := about.get("token_usage"), Mapping):
        usage = {"input_tokens": older.get("prompt_tokens")}
        usage["output_tokens"] = older.get("completion_tokens")
    if not usage:
        return None
    read, written = _count(usage["input_tokens"]), _count(usage["output_tokens"])
    details = usage.get("input_token_details") or {}

    def cached(*endings: str) -> int:  # OpenAI puts its tier of service before a key
        return sum(_count(n) for key, n in details.items() if key.endswith(endings))

    # With Anthropic's split by lifetime, LangChain leaves the total at 0.
    stored = cached("cache_creation") or cached("_5m_input_tokens", "_1h_input_tokens")
    call = ModelCall(model, read, written, cached("cache_read"), stored, cached("_1h_input_tokens"))
    return call if read or written else None


def _count(given: Any) -> int:
    return int(given) if isinstance(given, int | float) else 0


def with_estimates(
    call: ModelCall | None, model: str, sent: Iterable[BaseMessage], reply: BaseMessage
) -> ModelCall:
    """`call`, with an estimate for each count that the provider left out."""
    call = call or ModelCall(model, 0, estimate([reply]))
    return call if call.read else call._replace(read=estimate(sent))


def name_of(about: Mapping[str, Any], asked_for: Sequence[str], prices: Prices) -> str | None:
    """What to price a reply by. A provider answers with a longer name than it was asked by."""
    answered = about.get("model_name") or about.get("model")
    meant = [name for name in asked_for if len(asked_for) == 1 or str(answered).startswith(name)]
    name = next((name for name in meant if name in prices), answered or next(iter(meant), None))
    return str(name) if name else None


def prices_in(budget: Budget | None) -> Prices:
    return (budget and budget.prices) or {}


def price(call: ModelCall, prices: Prices) -> float | None:
    """In dollars, by `prices` or else by the public list. None if neither has the model."""
    if given := prices.get(call.model):
        return (call.read * given[0] + call.written * given[1]) / 1e6
    return _public_price(call, int(time.time()) // 60)


@lru_cache(maxsize=64)
def _public_price(call: ModelCall, minute: int) -> float | None:
    """Asked for twice of an agent's call. Kept only briefly, since prices change."""
    in_cache = call.cache_read + call.cache_written
    for_minutes = call.cache_written - call.cache_written_for_an_hour
    counts = (call.read - in_cache, call.written, call.cache_read, for_minutes)
    rates = _rates(call.model, minute)
    if rates is None or min(counts) < 0:
        listed = _listed(call)
        return listed and float(listed.total_price)
    return float(sum(map(mul, rates, (1, *counts, call.cache_written_for_an_hour))))


@lru_cache(maxsize=64)
def _rates(model: str, _minute: int) -> list[Decimal] | None:
    """The price of a call and of each kind of token, if they do not depend on the call's size."""
    from genai_prices.types import TieredPrices

    # Cached tokens count as read too, and those for an hour as written to the cache.
    kinds = [(1, 0), (0, 1), (1, 0, 1), (1, 0, 0, 1), (1, 0, 0, 1, 1)]
    empty, *single = listed = [_listed(ModelCall(model, *kind)) for kind in [(0, 0), *kinds]]
    if None in listed or TieredPrices in map(type, vars(empty.model_price).values()):
        return None
    return [empty.total_price, *(one.total_price - empty.total_price for one in single)]


def _listed(call: ModelCall) -> Any:
    from genai_prices import Usage, calc_price

    used = Usage(
        input_tokens=call.read,
        output_tokens=call.written,
        cache_read_tokens=call.cache_read or None,
        cache_write_tokens=call.cache_written or None,
        cache_write_1h_tokens=call.cache_written_for_an_hour or None,
    )
    try:
        return calc_price(used, call.model)
    except (LookupError, ValueError):
        return None

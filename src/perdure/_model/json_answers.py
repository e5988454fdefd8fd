"""Finds a model's final answer, as JSON, in its reply, and takes no draft or aside for it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_MOST_PLACES = 200  # in one reply, where JSON might begin
_TAGS = r"(\w+:)?(think|thinking|thoughts?|reasoning|scratchpad|analysis|reflection|draft)"
# Beside XML, these are the marks of Mistral, Kimi and gpt-oss.
_REASONING_STARTS = re.compile(
    rf"<{_TAGS}(\s[^<>]{{0,200}})?>|\[THINK\]|◁think▷|<\|channel\|>analysis", re.I
)
_REASONING_ENDS = re.compile(
    rf"</{_TAGS}>|\[/THINK\]|◁/think▷|<\|channel\|>final(<\|message\|>)?", re.I
)
_OPENING = re.compile(r"[{\[]")
_MEANT_AS_JSON = re.compile(r"""\{\s*(["']|\w+\s*:|\Z)|\[\s*(["'{\[]|-?[\d.]+\s*(,|\Z)|\Z)""")
_FOOTNOTE = re.compile(r"\[\d{1,3}(, ?\d{1,3})*\]")
_NONE = "The reply holds no valid JSON."
_UNCLEAR = "The reply does not make clear which JSON is the answer. Give that alone."


class _Found(NamedTuple):
    data: Any
    stands_alone: bool  # no words share its lines
    ends_reply: bool


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs) and any(made[key] != value for key, value in pairs):
        raise ValueError("A key has two values.")
    return made


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no number.")
    return number


# Options for `json.loads`, which otherwise takes NaN, and picks one of a key's two values.
EXACT: dict[str, Any] = {
    "object_pairs_hook": _object,
    "parse_float": _finite,
    "parse_constant": _finite,
}


def final_answer(text: str, problem_of: Callable[[Any], str]) -> Any:
    """The answer in `text`, if it has no problem. Raises `ValueError` with what is wrong."""
    data = _answer(text, problem_of)
    if problem := problem_of(data):
        raise ValueError(problem)
    return data


def _answer(text: str, problem_of: Callable[[Any], str]) -> Any:
    said = _without_reasoning(text)
    for whole in (text, said):  # a string in the JSON may quote a tag
        with suppress(ValueError, RecursionError):
            bare = re.sub(r"\A```\w*\s", "", whole.strip()).removesuffix("```")
            return json.loads(bare, **EXACT)
    *earlier, last = [*_among_words(said, problem_of)] or [None]
    if last is None:
        raise ValueError(_UNCLEAR if any(earlier) else _NONE)
    rivals = [one for one in earlier if one is None or one.data != last.data]
    if rivals:
        outranked = not last.stands_alone and any(one and one.stands_alone for one in rivals)
        if outranked or not last.ends_reply or isinstance(last.data, list):
            raise ValueError(_UNCLEAR)
    return last.data


def _without_reasoning(text: str) -> str:
    """A server's template may hold the opening tag, so the end of reasoning counts without it."""
    start = max((end.end() for end in _REASONING_ENDS.finditer(text)), default=0)
    unclosed = _REASONING_STARTS.search(text, start)
    return text[start : unclosed.start() if unclosed else None]


def _among_words(text: str, problem_of: Callable[[Any], str]) -> Iterator[_Found | None]:
    """Each object and array. None stands for one that is broken, or may be a footnote."""
    decoder = json.JSONDecoder(**EXACT)
    at, end = 0, len(text.rstrip().removesuffix("```").rstrip())
    for _ in range(_MOST_PLACES):
        if (opening := _OPENING.search(text, at)) is None:
            return
        start = opening.start()
        try:
            data, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError:
            is_broken = _MEANT_AS_JSON.match(text, start)
            at = _end_of_broken(text, start) if is_broken else start + 1
            yield from [None] * bool(is_broken)
            continue
        except (ValueError, RecursionError):
            break
        around = text[:start].rpartition("\n")[2] + text[at:].partition("\n")[0]
        stands_alone = not around.strip(" \t\r`")
        if stands_alone or not _FOOTNOTE.fullmatch(text, start, at):
            yield _Found(data, stands_alone, at >= end)
        elif not problem_of(data):
            yield None
    yield None  # the rest is unread


def _end_of_broken(text: str, start: int) -> int:
    """Where its brackets close. A part of broken JSON is not the answer."""
    depth = 0
    for token in re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[{}\[\]]').finditer(text, start):
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if not depth:
            return token.end()
    return len(text)

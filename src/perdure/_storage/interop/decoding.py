"""Reads the values that LangGraph's serializer wrote.

Those name a module and a constructor. Only the constructors in this file's tables are called. An
instance of any other class is filled in as our codec does it, or kept as data under its name.
"""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time
from importlib import import_module
from typing import Any, NamedTuple

from msgspec import msgpack

from perdure._model.control import Command, Interrupt, Overwrite, Send
from perdure._model.policies import TimeoutPolicy
from perdure._storage.codec import classes, dumped, kinds, trees
from perdure._storage.codec.freeze import Freezer, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.interop.serde import OUR_CODEC

# LangGraph's MessagePack extension codes.
_ONE, _POSITIONAL, _KEYWORDS, _METHOD, _PYDANTIC_1, _PYDANTIC_2, _ARRAY, _SNAPSHOT = range(8)

_SAME_AS_OURS = {
    "datetime": ("timedelta", "timezone"),
    "decimal": ("Decimal",),
    "ipaddress": [f"IPv{v}{shape}" for v in "46" for shape in ("Address", "Network", "Interface")],
    "uuid": ("UUID",),
    "zoneinfo": ("ZoneInfo",),
}
_MESSAGE = re.compile("(AI|Chat|Function|Human|Remove|System|Tool)Message(Chunk)?")


class Snapshot(NamedTuple):
    """The whole value of a DeltaChannel, which most checkpoints leave out."""

    value: Any


def _ours(name: str) -> Callable[..., Any]:
    def build(*parts: Any) -> Any:
        kind = kinds.kind_named(name)
        assert kind is not None
        return kind.rebuild(list(parts))

    return build


def _path(name: str) -> Callable[..., Any]:
    return lambda *parts: _ours(name)(os.path.join("", *parts))


def _interrupt(value: Any, ns: Any = None, **fields: Any) -> Interrupt[Any]:
    """Before an interrupt stored its id, it stored the namespace that the id is made of."""
    if ns and "id" not in fields:
        from xxhash import xxh3_128_hexdigest

        fields["id"] = xxh3_128_hexdigest("|".join(ns).encode())
    return Interrupt(value, **fields)


def _command(resume: Any = None, **fields: Any) -> Command[Any]:
    return Command(**fields) if resume is None else Command(resume=resume, **fields)


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    **{(module, name): _ours(name) for module, names in _SAME_AS_OURS.items() for name in names},
    **{
        (module, name): _path(name)
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("collections", "deque"): deque,
    ("datetime", "date"): date,
    ("datetime", "datetime"): datetime.fromisoformat,
    ("datetime", "time"): time,
    ("re", "compile"): _ours("Pattern"),
    ("pydantic.types", "SecretBytes"): _ours("pydantic.SecretBytes"),
    ("pydantic.types", "SecretStr"): _ours("pydantic.SecretStr"),
    ("langgraph.types", "Command"): _command,
    ("langgraph.types", "Interrupt"): _interrupt,
    ("langgraph.types", "Overwrite"): lambda value, type=None: Overwrite(value),
    ("langgraph.types", "Send"): lambda node, arg, timeout=None: Send(node, arg, timeout=timeout),
    ("langgraph.types", "TimeoutPolicy"): TimeoutPolicy,
}


class Decoder:
    """With `reuse`, a model that is read twice is one object, which nobody may then edit."""

    def __init__(self, declared: Mapping[str, type], reuse: bool = False) -> None:
        self._declared = declared
        self._freezer, self._thawer = Freezer(declared), Thawer(declared)
        self._models: dict[bytes, Any] | None = {} if reuse else None
        self._unpack = msgpack.Decoder(ext_hook=self._extension).decode

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, content = data
        if kind == "null":
            return None
        if kind in ("bytes", "bytearray"):
            return bytes(content) if kind == "bytes" else bytearray(content)
        if kind == "pickle":
            raise ValueError("This value is a pickle, which Perdure never loads: that runs code.")
        if kind not in ("msgpack", "json"):
            raise ValueError(f"This value was stored as {kind!r:.60}, by another serializer.")
        try:
            if kind == "json":
                return json.loads(content, object_hook=self.from_json)
            return self._unpacked(content)
        except (*trees.MALFORMED, ArithmeticError, re.error, Unstorable) as error:
            raise ValueError(f"This {kind} value cannot be read: {error!r:.200}.") from error

    def _unpacked(self, content: bytes) -> Any:
        trees.skim(content)
        return self._unpack(content)

    def _extension(self, code: int, view: memoryview) -> Any:
        content = bytes(view)
        if code == OUR_CODEC:
            trees.skim(content)
            return self._thawer.thaw(trees.unpack(content))
        if self._models is None or code != _PYDANTIC_2:
            return self._built(code, self._unpacked(content))
        if content not in self._models:
            self._models[content] = self._built(code, self._unpacked(content))
        return self._models[content]

    def _built(self, code: int, parts: Any) -> Any:
        if code == _SNAPSHOT:
            return Snapshot(parts)
        if code == _ARRAY:
            numpy, (dtype, shape, order, content) = import_module("numpy"), parts
            return numpy.frombuffer(content, dtype).reshape(shape, order=order).copy(order)
        if not _ONE <= code <= _PYDANTIC_2:
            raise ValueError(f"extension {code} is unknown")
        module, name, given = parts[:3]
        if (build := _BUILDERS.get((module, name))) is None:
            return self._instance(code, f"{module}:{name}", given)
        if code == _KEYWORDS:
            return build(**given)
        if name in ("set", "frozenset"):
            return build(map(_hashable, given))
        return build(*given) if code == _POSITIONAL else build(given)

    def _instance(self, code: int, name: str, given: Any) -> Any:
        if code == _ONE:  # an enum member, by its value
            return self._thawer.thaw([trees.ENUM, name, None, self._freezer.freeze(given)])
        if code in (_POSITIONAL, _METHOD):
            raise ValueError(f"{name} could be rebuilt only by calling it")
        fields = given if type(given) is dict else {"root": given}
        kind = classes.resolve(name, self._declared)
        if kind is not None and (found := dumped.instance(kind, fields)) is not None:
            return found
        tree = [trees.MODEL, name, self._freezer.freeze(fields), trees.DUMPED, None, None]
        return classes.Unresolved(name, fields, tree, [fields, *tree[3:]])

    def from_json(self, value: dict[str, Any]) -> Any:
        """The envelopes of LangChain, and of LangGraph's releases from before MessagePack."""
        if value.get("lc") not in (1, 2) or value.get("type") != "constructor":
            return value
        moved = import_module("langchain_core.load.mapping").SERIALIZABLE_MAPPING
        *path, name = moved.get(tuple(value["id"]), value["id"])
        module, args, fields = ".".join(path), value.get("args", ()), value.get("kwargs", {})
        if (build := _BUILDERS.get((module, name))) is not None:
            return build(*args, **fields)
        if module.startswith("langchain") and (found := _MESSAGE.fullmatch(name)):
            module = "langchain_core.messages." + found[1].lower().replace("remove", "modifier")
        if args:
            return self._instance(
                _ONE if len(args) == 1 else _POSITIONAL, f"{module}:{name}", args[0]
            )
        return self._instance(_KEYWORDS, f"{module}:{name}", fields)


def _hashable(item: Any) -> Any:
    return tuple(map(_hashable, item)) if type(item) is list else item

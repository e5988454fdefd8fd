"""Where a database is, from a URL or from a connection or pool of the user's.

We connect to the same place ourselves, and so never commit, block or alter what is theirs.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from perdure._io.sync import on_a_new_loop

_DRIVER = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)  # as SQLAlchemy spells it
_OURS = re.compile(r"(?<=[?&])(schema|lease|timeout)=([^&@]*)(?:&|$)")  # not libpq's
_LONGEST_NAME = 63  # bytes; Postgres would cut a longer one short


class Address(NamedTuple):
    options: dict[str, Any]  # libpq's
    ours: Mapping[str, str] = MappingProxyType({})  # the schema, the lease and the timeout

    @property
    def schema(self) -> str | None:
        return self.ours.get("schema")

    def __repr__(self) -> str:
        """Safe to show."""
        user, host, port, name = map(self.options.get, ("user", "host", "port", "dbname"))
        host = host or self.options.get("hostaddr")
        server = f"{f'{user}@' if user else ''}{host or ''}{f':{port}' if port else ''}"
        return f"postgresql://{server}/{name or ''}"


class Source:
    """Gives the address for each new connection. A pool's may change, as tokens expire."""

    def __init__(self, given: Any, options: Mapping[str, Any] | None = None) -> None:
        self._pool = None
        if isinstance(given, str):
            self.known = _parsed(given, options or {})
        elif isinstance(given, psycopg.Connection | psycopg.AsyncConnection):
            self.known = _behind(given)
        elif hasattr(given, "conninfo") and hasattr(given, "connection_class"):
            self._pool = given
            text = given.conninfo if isinstance(given.conninfo, str) else ""
            self.known = _parsed(text, given.kwargs if isinstance(given.kwargs, dict) else {})
        else:
            raise TypeError(
                "Expected a Postgres URL, or a connection or pool of psycopg 3, but got "
                f"{type(given).__module__}.{type(given).__qualname__}."
            )

    def address(self) -> Address:
        if self._pool is not None:
            self.known = on_a_new_loop(_like_those_of(self._pool))
        return self.known


def checked_schema(name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise ValueError(f"A schema's name must be printable text, not {name!r:.100}.")
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(
            f"A schema's name has at most {_LONGEST_NAME} bytes, unlike {name!r:.100}."
        )
    return name


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _parsed(text: str, extra: Mapping[str, Any]) -> Address:
    text, is_url = _DRIVER.subn("postgresql://", text)
    ours = {}
    if is_url and (named := _OURS.findall(text)):
        ours, text = {k: unquote(v) for k, v in named}, _OURS.sub("", text).rstrip("?&")
    options: dict[str, Any] | None = None
    with suppress(psycopg.Error, UnicodeError):  # their messages quote the password
        options = conninfo_to_dict(text)
    # An unescaped @ or / in a password moves the rest of it into parts that messages show.
    if options is None or (is_url and _has_stray_at(text)) or "\0" in text:
        raise ValueError(
            "The Postgres URL cannot be read; it is not shown, since it may hold a password. "
            "Write postgresql://user:password@host:port/database?option=value, with libpq's "
            "options, and percent-encode any of @ / ? % and spaces inside a part."
        )
    keywords = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    return Address(options | {k: v for k, v in extra.items() if k in keywords}, ours)


def _has_stray_at(url: str) -> bool:
    rest = re.sub(r"^[^@/]*@", "", url.removeprefix("postgresql://"))
    path, _, query = rest.partition("?")
    return "@" in path or re.search(r"@[^&]*/", query) is not None  # `user=a@b` is in order


def _behind(connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> Address:
    if connection.closed:
        raise ValueError("The given Postgres connection is closed. Give an open one, or a URL.")
    raw = connection.pgconn
    options = {o.keyword.decode(): o.val.decode() for o in raw.info if o.val}
    quiet = (pq.TransactionStatus.IDLE, pq.TransactionStatus.INTRANS)
    if raw.transaction_status not in quiet or raw.pipeline_status:
        return Address(options)
    # Beneath psycopg, which would begin a transaction.
    found = raw.exec_(b"SELECT current_schema(), nullif(current_setting('role'), 'none')")
    if not found.ntuples:
        return Address(options)
    schema, role = (
        value and bytes(value).decode(connection.info.encoding)
        for value in (found.get_value(0, 0), found.get_value(0, 1))
    )
    if role:
        escaped = re.sub(r"([\\\s])", r"\\\1", role)
        options["options"] = f"{options.get('options', '')} -c role={escaped}"
    return Address(options, {"schema": schema} if schema else {})


async def _like_those_of(given: Any) -> Address:
    """Ask a connection made as the pool makes its own: the pool may be full, or not yet open."""
    text, options = [
        await _result(part() if callable(part) else part) for part in (given.conninfo, given.kwargs)
    ]
    _parsed(text or "", {})
    options = {"connect_timeout": 10, **(options or {})}
    twin = await _result(given.connection_class.connect(text or "", **options))
    try:
        if configure := getattr(given, "_configure", None):
            await _result(configure(twin))
        return _behind(twin)
    finally:
        await _result(twin.close())


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value

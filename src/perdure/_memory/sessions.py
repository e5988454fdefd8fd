"""The threads that a user owns, for `export` and `forget`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from perdure._memory.served import Belongings
from perdure._model.constants import CONF
from perdure._model.errors import ThreadBusyError
from perdure._model.fingerprints import plain
from perdure._storage.caches import clear_beside
from perdure._storage.log import RowLog


def exported(savers: Iterable[Any], user_id: str) -> list[dict[str, Any]]:
    # Two savers may be on one database.
    found = {
        (session["session_id"], session["created_at"]): session
        for saver in savers
        for session in _sessions(saver, user_id)
    }
    return list(found.values())


def exported_by_servers(savers: Iterable[Any], user_id: str) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for saver in _databases(savers):
        for kind, items in Belongings(saver, user_id).exported().items():
            found.setdefault(kind, []).extend(_as_json(items))
    return found


def _databases(savers: Iterable[Any]) -> list[Any]:
    """One saver for each database that a server could use."""
    return list(
        {_log(one).tables.where: one for one in savers if _log(one).tables.database}.values()
    )


def _sessions(saver: Any, user_id: str) -> Iterator[dict[str, Any]]:
    for info in _log(saver).owned(user_id):
        newest = saver.get_tuple({CONF: {"thread_id": info.thread_id}})
        now = _log(saver).thread(info.thread_id)
        if now is None or now.owner != user_id:  # deleted meanwhile, and perhaps begun by another
            continue
        yield {
            "session_id": info.thread_id,
            "graph": info.graph,
            "status": info.status,
            "created_at": datetime.fromtimestamp(info.created_at, UTC).isoformat(),
            "updated_at": datetime.fromtimestamp(info.updated_at, UTC).isoformat(),
            "values": _as_json(plain(newest.checkpoint["channel_values"] if newest else {})),
        }


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return msgspec.to_builtins(value, enc_hook=str)


def delete(savers: list[Any], user_id: str, spared: str | None) -> tuple[int, list[str]]:
    """How many threads are gone, and the ids of those that a live run kept."""
    databases = _databases(savers)
    for saver in databases:
        Belongings(saver, user_id).delete_starters()
    deleted, busy = _delete_threads(savers, user_id, spared)
    for saver in databases:
        clear_beside(saver._database)  # whose entries do not say whose they are
        busy += Belongings(saver, user_id).delete_rest(spared)
    return deleted, list(dict.fromkeys(busy))


def _delete_threads(savers: list[Any], user_id: str, spared: str | None) -> tuple[int, list[str]]:
    deleted, busy = 0, []
    for log in map(_log, savers):
        for thread_id in [info.thread_id for info in log.owned(user_id)]:
            if thread_id == spared:
                continue
            try:
                with log.editing(thread_id, touch=False) as writer:
                    if writer.thread.owner == user_id:  # asked again, now that it is held
                        writer.delete()
                        deleted += 1
            except ThreadBusyError:
                busy.append(thread_id)
    return deleted, busy


def _log(saver: Any) -> RowLog:
    log = saver._as_log() if hasattr(type(saver), "_as_log") else None
    if log is None:
        raise TypeError(
            f"{type(saver).__name__} does not record who owns a thread, so a user's sessions "
            "cannot be found in it. Use one of Perdure's savers, or pass sessions=False."
        )
    return log  # type: ignore[no-any-return]

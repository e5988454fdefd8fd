"""The runs that this process has live, by token. Across processes the tables know."""

from __future__ import annotations

import os

from perdure._io import forks
from perdure._model.ports import Holder
from perdure._storage.tables import Tables

holders: dict[int, Holder] = {}

forks.in_each_child(holders.clear)


def new_token() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def enter(tables: Tables, run: int, holder: Holder) -> None:
    if run not in holders:
        tables.hold(run)
        holders[run] = holder


def leave(tables: Tables, run: int) -> None:
    if run in holders:
        tables.drop(run)
        holders.pop(run, None)


def is_alive(tables: Tables, run: int) -> bool:
    return run in holders or tables.alive(run)

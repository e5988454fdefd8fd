"""What Perdure adds to LangGraph: effects, timers, signals, children, limits and budgets."""

from typing import TYPE_CHECKING, Any

from perdure._api.effects import effect, effect_key
from perdure._drive.timers_and_signals import sleep, wait_for
from perdure._model.budgets import Budget
from perdure._model.errors import ChildError
from perdure._model.limits import Limit
from perdure._model.records import Answer, ThreadInfo
from perdure._storage.encryption import Encryption
from perdure._storage.reencryption import ReencryptionReport
from perdure._storage.retention import Retention, RetentionReport

if TYPE_CHECKING:
    from perdure._threads.spawning import aspawn, spawn

__all__ = [
    "Answer",
    "Budget",
    "ChildError",
    "Encryption",
    "Limit",
    "ReencryptionReport",
    "Retention",
    "RetentionReport",
    "ThreadInfo",
    "aspawn",
    "effect",
    "effect_key",
    "sleep",
    "spawn",
    "wait_for",
]


def __getattr__(name: str) -> Any:
    """The queue is slow to import, and most programs do without it."""
    if name in ("aspawn", "spawn"):
        from perdure._threads import spawning

        return getattr(spawning, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

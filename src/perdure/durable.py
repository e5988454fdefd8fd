"""What Perdure adds to LangGraph: effects, timers, signals, budgets and retention."""

from perdure._api.effects import effect, effect_key
from perdure._drive.timers_and_signals import sleep, wait_for
from perdure._model.budgets import Budget
from perdure._model.records import Answer, ThreadInfo
from perdure._storage.encryption import Encryption
from perdure._storage.reencryption import ReencryptionReport
from perdure._storage.retention import Retention, RetentionReport

__all__ = [
    "Answer",
    "Budget",
    "Encryption",
    "ReencryptionReport",
    "Retention",
    "RetentionReport",
    "ThreadInfo",
    "effect",
    "effect_key",
    "sleep",
    "wait_for",
]

"""Helps to prove that a graph survives crashes and waits, and still does what it did."""

from perdure._io.fake_clock import FakeClock
from perdure._langchain.scripted import ScriptedModel
from perdure._model.errors import NotRecordedError
from perdure.testing._crashes import CrashUnsafeError, crash_everywhere
from perdure.testing._replay.differences import Divergence
from perdure.testing._replay.replaying import ReplayResult, areplay, replay

__all__ = [
    "CrashUnsafeError",
    "Divergence",
    "FakeClock",
    "NotRecordedError",
    "ReplayResult",
    "ScriptedModel",
    "areplay",
    "crash_everywhere",
    "replay",
]

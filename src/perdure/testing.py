"""Helps to prove that a graph survives crashes and waits."""

from perdure._api.crashes import CrashUnsafeError, crash_everywhere
from perdure._drive.fake_clock import FakeClock
from perdure._langchain.scripted import ScriptedModel

__all__ = ["CrashUnsafeError", "FakeClock", "ScriptedModel", "crash_everywhere"]

"""Helps to prove that a graph survives crashes and waits."""

from perdure._io.fake_clock import FakeClock
from perdure._langchain.scripted import ScriptedModel
from perdure.testing._crashes import CrashUnsafeError, crash_everywhere

__all__ = ["CrashUnsafeError", "FakeClock", "ScriptedModel", "crash_everywhere"]

"""Finishes crashed runs, and wakes the threads whose timers, signals or deadlines are due."""

from perdure.worker.embedded import EmbeddedScheduler
from perdure.worker.ports import Scheduler
from perdure.worker.runner import Runner
from perdure.worker.service import Worker

__all__ = ["EmbeddedScheduler", "Runner", "Scheduler", "Worker"]

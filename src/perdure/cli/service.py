"""What the commands that run until they are stopped share: their log, and how they stop."""

from __future__ import annotations

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from perdure._model.extras import install_command
from perdure._project.errors import UsageError
from perdure._project.tracebacks import trace_of
from perdure._storage import live
from perdure.cli.exits import FAILED, INTERRUPTED
from perdure.cli.reports import counted
from perdure.cli.terminal import lines_of, visible

logger = logging.getLogger("perdure.worker")

_LEVELS = {logger.name: logging.INFO, "perdure.server": logging.INFO, "uvicorn": logging.WARNING}
_GRACE = 2.0  # seconds past the drain timeout, for cancelled runs to let go of their threads
_DRAINING = b"Draining. Press Ctrl-C to quit without waiting for running tasks.\n"


def check_drain_timeout(seconds: float) -> None:
    if not math.isfinite(seconds):
        raise UsageError("--drain-timeout must be a finite number of seconds.")


@contextmanager
def needing_the_extra(extra: str = "server") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}. Install it with: {install_command(extra)}") from None


class _Formatter(logging.Formatter):
    """Users' text can neither steer a terminal nor pass for an entry of its own."""

    def format(self, record: logging.LogRecord) -> str:
        text = f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"
        if record.exc_info and record.exc_info[1]:
            text += f"\n{trace_of(record.exc_info[1]).rstrip()}"
        return "\n  ".join(map(visible, lines_of(text)))


@contextmanager
def logging_to_stderr(level: int = logging.NOTSET) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(level)
    handler.setFormatter(_Formatter())
    before = {one: (one.level, one.propagate) for one in map(logging.getLogger, _LEVELS)}
    for one in before:
        one.addHandler(handler)
        one.setLevel(one.level or _LEVELS[one.name])
        one.propagate = False
    try:
        yield
    finally:
        for one, (level, propagate) in before.items():
            one.removeHandler(handler)
            one.setLevel(level)
            one.propagate = propagate


@contextmanager
def draining(stop: Callable[[], None], timeout: float) -> Iterator[None]:
    """SIGTERM or Ctrl-C calls `stop`, and from then on the process has a deadline."""
    asked = threading.Event()

    def drain(number: int, _frame: object) -> None:
        if asked.is_set():
            if number == signal.SIGINT:
                os._exit(INTERRUPTED)
            return
        asked.set()
        stop()
        # Python cannot end a thread, and at its exit waits for those that run nodes.
        deadline = threading.Timer(min(timeout + _GRACE, threading.TIMEOUT_MAX), _give_up)
        deadline.daemon = True
        deadline.start()
        with suppress(OSError):
            os.write(2, _DRAINING)

    numbers = (signal.SIGTERM, signal.SIGINT)
    before = {number: signal.signal(number, drain) for number in numbers}
    try:
        yield
        # Closing the database would free the threads of nodes that still run.
        while asked.is_set() and live.holders:
            time.sleep(0.02)
    except BaseException as error:
        logger.critical("The worker cannot go on.", exc_info=error)
        _quit(FAILED)
    finally:
        for number in () if asked.is_set() else numbers:
            signal.signal(number, before[number])


def _give_up() -> None:
    if stuck := len(live.holders):
        logger.warning("Left %s unfinished, for the next worker.", counted(stuck, "run"))
    _quit(0)


def _quit(code: int) -> None:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(code)

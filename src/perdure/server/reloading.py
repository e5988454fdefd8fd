"""`--reload`: a server process that is replaced whenever the code changes."""

from __future__ import annotations

import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from watchfiles import DefaultFilter, watch

logger = logging.getLogger("perdure.server")

_PATIENCE = 4  # seconds for the old process to stop
_WATCHED = re.compile(r".*\.(py|env)|\.env\..*|.*langgraph.*\.json")


def reloading(arguments: Sequence[str], folder: str) -> int:
    """Run `perdure` with these arguments, and again whenever the code under `folder` changes."""

    def matters(change: Any, path: str) -> bool:
        return bool(_WATCHED.fullmatch(os.path.basename(path))) and DefaultFilter()(change, path)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    command = [sys.executable, "-m", "perdure", *arguments]
    process = subprocess.Popen(command)
    try:
        with suppress(KeyboardInterrupt):
            for _ in watch(folder, watch_filter=matters, ignore_permission_denied=True):
                logger.info("The code has changed. Restarting.")
                _end(process)
                process = subprocess.Popen(command)
    finally:
        _end(process)
    return 0


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_PATIENCE)
    except subprocess.TimeoutExpired:  # its runs go on in the next one
        process.kill()
        process.wait()

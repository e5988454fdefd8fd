"""Exceptions from the user's code, told without Perdure's own frames."""

from __future__ import annotations

import os
import re
import sysconfig
import traceback

import perdure
from perdure._model.errors import GraphChangedError, SetupError, ThreadBusyError

_STDLIB = os.path.join(sysconfig.get_path("stdlib"), "")
_PLUMBING = ("asyncio", "concurrent", "importlib")
_OURS = (
    os.path.dirname(perdure.__file__) + os.sep,
    *(os.path.join(_STDLIB, name, "") for name in _PLUMBING),
    "<frozen ",
)
_OUR_FRAME = re.compile(
    r'^  File "[^"\n]*[/\\](?:perdure[/\\](?:_[a-z]+|cli|worker)|asyncio|concurrent)[/\\].*\n'
    r"(?:    .*\n)*",
    re.MULTILINE,
)


def _users(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in stack if not frame.filename.startswith(_OURS)]


def _is_a_librarys(file: str) -> bool:
    return "site-packages" in file or file.startswith(_STDLIB)


def cause_of(error: BaseException) -> str:
    """The error and the last line of the user's own code that led to it, in a sentence."""
    frames = _users(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if not _is_a_librarys(frame.filename)]
    known = frames and not isinstance(error, SyntaxError)  # which says where by itself
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if known else ""
    return f"{type(error).__name__}: {error}{where}"


def without_our_frames(trace: str) -> str:
    """A stored traceback, which another installation may have written."""
    return _OUR_FRAME.sub("", trace)


def is_refusal(error: BaseException | None) -> bool:
    """Whether the run never began, so that the thread is as it was."""
    if not isinstance(error, ThreadBusyError | GraphChangedError):
        return False
    return not _users(traceback.extract_tb(error.__traceback__))  # or a node's own call met it


def trace_of(error: BaseException) -> str:
    if isinstance(error, SetupError) or is_refusal(error):
        return f"{type(error).__name__}: {error}\n"
    whole = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = whole
    while link is not None:
        link.stack[:] = _users(link.stack)
        link = link.__cause__ or link.__context__
    return "".join(whole.format())

"""`perdure python`: the real interpreter, started so that it installs the `langgraph` alias."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from perdure.cli.exits import WRONG_USAGE

_STARTUP = Path(__file__).parent.parent / "_startup"


def python(args: list[str]) -> NoReturn:
    """Run Python with `import langgraph` resolving to Perdure.

    Takes Python's own arguments: a script, -m MODULE or -c CODE.
    """
    if flag := _blocking_flag(args):
        print(
            f"Error: with -{flag}, Python would skip the alias. Leave it out, or call "
            "perdure.compat.install() at the top of the program.",
            file=sys.stderr,
        )
        sys.exit(WRONG_USAGE)
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *args], {**os.environ, "PYTHONPATH": path}
    if sys.platform == "win32":  # where exec returns to the shell at once
        import subprocess

        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _blocking_flag(args: list[str]) -> str | None:
    """The interpreter's option, if any, that makes it ignore PYTHONPATH or `sitecustomize`."""
    words = iter(args)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if not (found := re.fullmatch(r"-(?=[^-])([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        flags, takes_value, value = found.groups()
        if blocking := set(flags) & set("EIS"):
            return min(blocking)
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(words, None)
    return None

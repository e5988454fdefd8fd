"""A project's variables, which are set before a command reads its options or imports a target."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from perdure._project import json_text
from perdure._project.errors import UsageError

PROJECT_FILE = "langgraph.json"
_LOCALE = "this locale lacks one of its characters. Set PYTHONUTF8=1"


def load(arguments: Sequence[str]) -> list[str]:
    """Set the `env` of the project's file or, without one, its `.env`. Returns warnings.

    What the process was started with wins, so that a deployment can override a file.
    """
    notes: list[str] = []
    for name, value in _variables(Path(_project_file(arguments)), notes).items():
        try:
            if value is not None:
                os.environ.setdefault(name, value if isinstance(value, str) else json.dumps(value))
        except (ValueError, OSError) as error:
            why = _LOCALE if isinstance(error, UnicodeError) else error
            raise UsageError(f"{name!r} cannot be set as an environment variable: {why}.") from None
    return notes


def _project_file(arguments: Sequence[str]) -> str:
    """The command has yet to parse its `--config`."""
    words = (part for word in arguments for part in re.split("(?<=^--config)=", word))
    return dict(pairwise(words)).get("--config", PROJECT_FILE)


def _variables(file: Path, notes: list[str]) -> dict[str, Any]:
    project = json_text.parse(file.read_bytes(), str(file)) if file.is_file() else None
    env = project.get("env") if isinstance(project, dict) else None
    if isinstance(env, dict):
        return env
    if isinstance(env, str):
        return _dotenv(file.parent / env.replace("\\", "/"), notes)
    usual = file.parent / ".env"  # which may also be a virtual environment
    return _dotenv(usual, notes) if usual.is_file() else {}


def _dotenv(path: Path, notes: list[str]) -> dict[str, Any]:
    from dotenv import dotenv_values

    try:
        text = path.read_text("utf-8-sig")
    except FileNotFoundError:
        notes.append(f"There is no file {path}, so no variables are read from it.")
        return {}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"Byte {error.start} of {path} is not UTF-8. Save it as UTF-8.") from None
    notes += (f"{path}, line {line}: {doubt}" for line, doubt in _doubts(text))
    return dotenv_values(stream=io.StringIO(text))


def _doubts(text: str) -> Iterator[tuple[int, str]]:
    """Lines of a .env that do not mean what they seem to. Their values may be secrets."""
    from dotenv.parser import parse_stream

    for name, value, (written, line), failed in parse_stream(io.StringIO(text)):
        line += written[: len(written) - len(written.lstrip())].count("\n")
        if failed or (name and not re.fullmatch(r"[\w.-]+", name)):
            yield line, "write NAME=value, and close any quote. This line has no effect as it is."
        elif value and re.match(r"[A-Za-z]:(?!/).*[\a-\r]", value, re.DOTALL):
            yield line, f"a backslash in {name} is read as an escape. Write the path unquoted."
        elif value and value[0] in "\u201c\u201e\u2018":
            yield line, f"the curly quotes are part of {name}. Use straight ones."

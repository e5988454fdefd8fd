"""The shop's own record of the calls that it served, kept apart from Perdure's database."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FILE = "ledger.jsonl"

# Set for the process that is to be killed. Its model prints THINKING midway, and then waits.
HOLD = "PERDURE_DEMO_HOLD"
THINKING = "the model is deciding what to do next"


def append(folder: Path, entry: dict[str, Any]) -> None:
    with open(folder / FILE, "a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")


def read(folder: Path) -> list[dict[str, Any]]:
    path = folder / FILE
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

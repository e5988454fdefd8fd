"""Evaluates a caller's schemas in other processes, which can be ended.

A regular expression that backtracks keeps the interpreter's lock, so a thread would not do. Nor
would a linear engine: nested `$ref`s take exponential time without any pattern.
"""

from __future__ import annotations

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

from perdure.server.loop.shapes import Json

SECONDS = 2  # of processor time, for one check
_PATIENCE = 60  # seconds by the clock, on however busy a machine
_PROCESSES = 4
_LONGEST_ANSWER = 2**28  # bytes: a model's largest response, escaped
# -P keeps this folder's modules from hiding others of their names.
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("checker.py")), str(SECONDS))


class Unusable(Exception):
    """The fault is the schema's, so another reply would do no better."""


class Schemas:
    """Its processes start when they are first needed, and serve one check at a time."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []

    async def check(self, schema: Json) -> None:
        """Raises `ValueError` if it is no JSON Schema, or `Unusable`."""
        await self._ask(schema, None)

    async def find(self, schema: Json, text: str) -> Any:
        """The final answer in `text`. Raises `ValueError` if it does not fit, or `Unusable`."""
        return await self._ask(schema, text)

    async def unknown_keys(self, schema: Json, arguments: Json) -> str:
        """Those that a tool's `schema` does not describe, if any. May raise `Unusable`."""
        return "\n".join(await self._ask(schema, arguments))

    async def _ask(self, schema: Json, given: str | Json | None) -> Any:
        async with self._turns:
            process = await self._take()
            try:
                line = await _exchange(process, json.dumps([schema, given]).encode() + b"\n")
            except BaseException:
                await _end(process)
                raise
            self._idle.append(process)
        verdict, said = json.loads(line)
        if verdict == "unusable":
            raise Unusable(f"output_schema cannot be used: {said}")
        if verdict == "misfit":
            raise ValueError(said)
        return said

    async def _take(self) -> Process:
        while self._idle:
            if (process := self._idle.pop()).returncode is None:
                return process
        return await asyncio.create_subprocess_exec(
            *_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=_LONGEST_ANSWER
        )

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())


async def _exchange(process: Process, question: bytes) -> bytes:
    assert process.stdin is not None and process.stdout is not None
    with suppress(TimeoutError, ConnectionError, asyncio.IncompleteReadError):
        async with asyncio.timeout(_PATIENCE):
            process.stdin.write(question)
            await process.stdin.drain()
            return await process.stdout.readuntil()
    raise Unusable(
        f"output_schema cannot be used: its check did not end within the limit of {SECONDS} "
        "seconds of processor time. Look for a pattern that backtracks, such as (a+)+$, or for "
        "$refs that multiply the work."
    )


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()

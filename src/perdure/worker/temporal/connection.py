"""Where Temporal is, and how to be let in."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from perdure._model.pages import pages
from perdure.worker.graphs import logger

T = TypeVar("T")

PATIENCE = 5.0  # seconds for an answer
_AT_ONCE = 16
_REFUSALS = (
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
)


class Temporal:
    """`options` are those of `temporalio.client.Client.connect`: `namespace`, `tls`, `api_key`...

    What they leave out comes from the `TEMPORAL_*` variables and the profile of Temporal's tools.
    """

    def __init__(self, address: str, task_queue: str = "perdure", **options: Any) -> None:
        parts = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address)
        if parts is None or not 0 < int(parts[1]) < 2**16:
            # It is not quoted, since a URL might hold a password.
            raise ValueError("Give Temporal's address as HOST:PORT, such as localhost:7233.")
        if not re.fullmatch(r"(?a)[\w.-]{1,100}", task_queue):
            raise ValueError("A task queue's name is 1 to 100 letters, digits, '.', '_' or '-'.")
        try:
            ambient: dict[str, Any] = {**ClientConfig.load_client_connect_config()}
        except (OSError, RuntimeError) as error:
            raise ValueError(f"Temporal's settings cannot be read: {error}") from None
        if options.get("tls") is True and ambient.get("tls"):
            del options["tls"]  # keep the certificates
        self.address, self.task_queue = address, task_queue
        self._options = {"namespace": "default", **ambient, **options, "target_host": address}

    async def connect(self) -> Client:
        async with asyncio.timeout(PATIENCE):
            return await Client.connect(**{"runtime": _quiet_runtime(), **self._options})

    async def check(self) -> None:
        """Raises `ValueError` if Temporal refuses us. One that is down may yet come back."""
        namespace = self._options["namespace"]
        try:
            service = (await self.connect()).workflow_service
            async with asyncio.timeout(PATIENCE):
                await service.describe_namespace(DescribeNamespaceRequest(namespace=namespace))
        except RPCError as error:
            if error.status in _REFUSALS:
                raise ValueError(
                    f"Temporal at {self.address} refuses the namespace {namespace!r}: "
                    f"{error.message} Check its name, and TEMPORAL_API_KEY."
                ) from None
        except (RuntimeError, TimeoutError):
            pass


class TemporalClient:
    """For calls that the database can ask for again. It says once an outage who is `waiting`."""

    def __init__(self, temporal: Temporal, waiting: str) -> None:
        self._temporal, self._waiting = temporal, waiting
        self._client: Client | None = None
        self._down = False

    async def call(self, *calls: Callable[[Client], Awaitable[object]]) -> bool:
        """False unless Temporal took them all."""
        try:
            client = self._client = self._client or await self._temporal.connect()
            async with asyncio.timeout(PATIENCE):
                await asyncio.gather(*(call(client) for call in calls))
        except (RPCError, RuntimeError, TimeoutError) as error:
            if not self._down:
                said, address = str(error) or "It does not answer.", self._temporal.address
                logger.error("%s for Temporal at %s. %s", self._waiting, address, said)
            self._down = True
            return False
        self._down = False
        return True

    async def each(
        self, call: Callable[[Client, T], Awaitable[object]], items: Sequence[T]
    ) -> bool:
        """A few at a time, until one fails."""

        def on(item: T, client: Client) -> Awaitable[object]:
            return call(client, item)

        for some in pages(items, _AT_ONCE):
            if not await self.call(*(partial(on, one) for one in some)):
                return False
        return True


@cache
def _quiet_runtime() -> Runtime:
    """The default one prints each retry of each call. We say once that Temporal is down."""
    return Runtime(telemetry=TelemetryConfig(logging=None))

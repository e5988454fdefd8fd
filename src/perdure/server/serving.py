"""Listens, runs the API beside its worker, and stops in good order."""

from __future__ import annotations

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import uvicorn

from perdure._io import own_loop
from perdure._io.collector import serving_for_long
from perdure._project.errors import UsageError
from perdure.worker import Worker

_GRACE = 2  # seconds for open requests. Streams are then cut, and their clients reconnect.


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {cause}. See --host and --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """The worker has an event loop of its own, so no node can hold a request up for long."""

    def __init__(self, app: Any, worker: Worker | None = None) -> None:
        options: Any = {"access_log": False, "log_config": None, "server_header": False}
        options |= {"timeout_graceful_shutdown": _GRACE, "timeout_keep_alive": 75}
        super().__init__(uvicorn.Config(app, lifespan="on", **options))
        self._worker = worker
        self._threads = ThreadPoolExecutor(1, "perdure-worker")
        self._working: Any = None

    def serve_on(self, listener: socket.socket) -> None:
        """Until `stop` is called, and the worker has drained."""
        try:
            with serving_for_long():
                own_loop.run(self.serve([listener]))
        finally:
            self.stop()
            self._threads.shutdown()
        if self._working is not None:
            self._working.result()
        elif not self.started:
            raise SystemExit(1)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and self._worker is not None:  # after the lifespan, which nodes may need
            self._working = self._threads.submit(self._worker.run_until_stopped)
            self._working.add_done_callback(lambda _: self.stop())

    def capture_signals(self) -> Any:
        return nullcontext()  # they are the caller's

    def stop(self) -> None:
        """Any thread, and a signal handler, may call this."""
        self.should_exit = True
        if self._worker is not None:
            self._worker.stop()

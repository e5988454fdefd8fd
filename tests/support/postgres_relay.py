"""A network between a client and the tests' server, which counts requests and can lose them."""

import socket
import threading
from contextlib import suppress


class Relay:
    """`fate` is given each request, and returns None or what becomes of it.

    "lost": it never arrives. "unanswered": it is carried out, and the answer is lost.
    "late": it arrives at `deliver()`. In those three the client's connection breaks.
    "cut short": all but its end arrives, and the connection stays. "ignored": none of it does.
    """

    def __init__(self, server):
        self._server, self._sockets, self._late = server, [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.requests = []
        self.fate = lambda _: None
        self.struck = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def to(self, url):
        port = self._listener.getsockname()[1]
        return url.replace(f":{self._server.port}/", f":{port}/") + "&sslmode=disable"

    def once(self, fate, marker=b"", skip=0):
        """Strike one request: the first with `marker` in it, after `skip` of them."""
        turns = iter([*[None] * skip, fate])
        self.struck.clear()
        self.fate = lambda request: next(turns, None) if marker in request else None

    def deliver(self):
        for upstream, request, answered in self._late:
            upstream.sendall(request)
            assert answered.wait(30)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                upstream = socket.create_connection(("127.0.0.1", self._server.port))
                for end in (client, upstream):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(end)
                shared = (client, upstream, threading.Event(), threading.Event())
                for pump in (self._requests, self._answers):
                    threading.Thread(target=pump, args=shared, daemon=True).start()

    def _requests(self, client, upstream, muted, answered):
        with suppress(OSError):
            while request := client.recv(2**20):
                # A request in the extended protocol ends with Sync. The others log in or out.
                fate = None
                if request.endswith(b"S\0\0\0\4"):
                    self.requests.append(request)
                    fate = self.fate(request)
                if fate is None:
                    upstream.sendall(request)
                    continue
                muted.set()
                if fate in ("unanswered", "cut short"):
                    upstream.sendall(request if fate == "unanswered" else request[:-5])
                if fate == "late":
                    self._late.append((upstream, request, answered))
                if fate == "unanswered":
                    answered.wait(30)
                self.struck.set()
                if fate in ("lost", "unanswered", "late"):
                    _hang_up(client)
                if fate not in ("lost", "unanswered"):
                    return
        _hang_up(upstream)

    def _answers(self, client, upstream, muted, answered):
        with suppress(OSError):
            while answer := upstream.recv(2**20):
                if not muted.is_set():
                    client.sendall(answer)
                elif answer[-6:-1] == b"Z\0\0\0\5":  # ready for the next request
                    answered.set()
        if not muted.is_set():
            _hang_up(client)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in (self._listener, *self._sockets):
            _hang_up(end)
            end.close()


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

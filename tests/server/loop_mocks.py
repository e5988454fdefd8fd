"""A loopback server that plays both model providers, and the caller's tools."""

import json
import select
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.provider_replies import Says, error_body, provider_at, spoken
from tests.support.provider_rules import refusal


class Seen(NamedTuple):
    headers: dict
    body: dict


class Answers(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


class Hangs:
    """Never answers, and notices when its caller gives up."""

    def __init__(self):
        self.reached, self.dropped = threading.Event(), threading.Event()


class Mock(ThreadingHTTPServer):
    """`script[name]` holds the next answers of "model" or of a tool. The last one repeats."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.script, self.seen = {}, defaultdict(list)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen[f"GET {self.path}"].append(Seen(dict(self.headers), {}))
        self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        provider = provider_at(self.path)
        name = "model" if provider else self.path.split("/")[-1]
        self.server.seen[name].append(Seen({k.lower(): v for k, v in self.headers.items()}, body))
        script = self.server.script.get(name, [Answers(404)])
        answer = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(answer, Hangs):
            answer.reached.set()
            if select.select([self.connection], [], [], 60)[0]:
                answer.dropped.set()
            return
        if problem := provider and refusal(provider, body):
            answer = Answers(400, error_body(problem).encode())
        elif isinstance(answer, Says):
            kind = "text/event-stream" if body.get("stream") else "application/json"
            text = "".join(spoken(provider, answer, body, (100, 10)))
            answer = Answers(200, text.encode(), [("content-type", kind)])
        elif not isinstance(answer, Answers):
            answer = _json(answer)
        with suppress(ConnectionError):
            self.send_response(answer.status)
            for header in answer.headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.body)


def _json(data):
    return Answers(200, json.dumps(data).encode(), [("content-type", "application/json")])

"""A loopback server that speaks OpenAI's and Anthropic's chat protocols, from a script."""

import json
import select
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.provider_replies import Says, error_body, event_of, provider_at, spoken
from tests.support.provider_rules import refusal

READ, WRITTEN = 1000, 100  # the tokens of every reply
SILENCE = object()  # a reply that never comes
HUM = object()  # a stream that is kept open with comments


@dataclass
class Cut:
    """Half of a reply. If `tidy`, the HTTP body still ends as it should."""

    text: str
    tidy: bool = False


@dataclass
class Status:
    code: int
    headers: dict = field(default_factory=lambda: {"Retry-After": "0"})
    message: str = ""


@dataclass
class Raw:
    """A body of JSON data or text. For a stream, it is a list of events."""

    body: object
    kind: str = "application/json"


class Provider(ThreadingHTTPServer):
    """Refuses what the real services refuse, and notes why in `refused`.

    A reply in `script` is text, a tool call, `Says`, an HTTP status, a `Status`, a `Cut`,
    a `Raw`, `SILENCE`, `HUM`, or a function from the request to one of these.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reset()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.script, self.requests, self.refused, self.envelopes = [], [], [], []

    def chat(self, provider, **options):
        """A chat model of "openai" or "anthropic" that calls this server."""
        from langchain_anthropic import ChatAnthropic
        from langchain_openai import ChatOpenAI

        if provider == "openai":
            options = {"model": "gpt-4.1-mini", "base_url": f"{self.url}/v1", **options}
            return ChatOpenAI(api_key="not-a-key", **options)
        options = {"model": "claude-haiku-4-5", "base_url": self.url, **options}
        return ChatAnthropic(api_key="not-a-key", **options)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.envelopes.append((self.path, dict(self.headers)))
        self.close_connection = True
        if problem := refusal(provider_at(self.path), request):
            self.server.refused.append(problem)
            reply = Status(400, message=problem)
        else:
            reply = self.server.script.pop(0)
        with suppress(ConnectionError):
            self._answer(request, reply(request) if callable(reply) else reply)

    def _answer(self, request, reply):
        if reply is SILENCE:
            return select.select([self.connection], [], [], 60)
        if reply is HUM:
            comments = (time.sleep(0.01) or ": wait\n\n" for _ in range(6000))
            return self._send(200, "text/event-stream", comments, {})
        if isinstance(reply := Status(reply) if isinstance(reply, int) else reply, Status):
            body = error_body(reply.message or f"Status {reply.code}")
            return self._send(reply.code, "application/json", [body], reply.headers)
        if isinstance(reply, Raw) and request.get("stream"):
            return self._send(200, "text/event-stream", map(event_of, [*reply.body, "[DONE]"]), {})
        if isinstance(reply, Raw):
            text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            return self._send(200, reply.kind, [text], {})
        cut = reply if isinstance(reply, Cut) else None
        says = _says(cut.text if cut else reply)
        parts = spoken(provider_at(self.path), says, request, (READ, WRITTEN))
        if request.get("stream"):
            return self._send(200, "text/event-stream", parts[:3] if cut else parts, {}, cut)
        return self._send(200, "application/json", [parts[0][:20]] if cut else parts, {}, cut)

    def _send(self, status, kind, parts, headers, cut=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        for part in map(str.encode, parts):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        if cut is None or cut.tidy:
            self.wfile.write(b"0\r\n\r\n")


def _says(reply):
    if isinstance(reply, dict):
        return Says(calls=[(reply["name"], reply["args"])])
    return Says(reply) if isinstance(reply, str) else reply

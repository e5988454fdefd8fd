"""A loopback server that plays both model providers, and the caller's tools."""

import json
import select
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Seen(NamedTuple):
    headers: dict
    body: dict


class Says(NamedTuple):
    """A model's reply. Each call is (name, arguments), the latter as a dict or as raw text."""

    text: str = ""
    calls: tuple = ()
    ending: str | None = None  # "length", or "cut" for a stream that just stops


class Answers(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


class Hangs:
    """Never answers, and notices when its caller gives up."""

    def __init__(self):
        self.reached, self.dropped = threading.Event(), threading.Event()


def calls(*pairs):
    return Says(calls=pairs)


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
        provider = {"completions": _openai, "messages": _anthropic}.get(self.path.split("/")[-1])
        name = "model" if provider else self.path.split("/")[-1]
        self.server.seen[name].append(Seen({k.lower(): v for k, v in self.headers.items()}, body))
        script = self.server.script.get(name, [Answers(404)])
        answer = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(answer, Hangs):
            answer.reached.set()
            if select.select([self.connection], [], [], 60)[0]:
                answer.dropped.set()
            return
        if isinstance(answer, Says):
            answer = provider(answer, body.get("stream"))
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


def _events(events):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    text = "".join(f"{n}data: {json.dumps(e)}\n\n" for n, e in zip(named, events, strict=True))
    return Answers(200, text.encode(), [("content-type", "text/event-stream")])


def _raw(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


_ids = iter(range(10**9))


def _openai(says, streams):
    made = [
        {"id": f"c{next(_ids)}", "type": "function", "function": {"name": n, "arguments": _raw(a)}}
        for n, a in says.calls
    ]
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}}
    ending = {"index": 0, "finish_reason": says.ending or ("tool_calls" if made else "stop")}
    about = {"id": "r", "model": "mock", "created": 1}
    if not streams:
        message = {"role": "assistant", "content": says.text or None, "tool_calls": made or None}
        return _json({**about, **usage, "choices": [{**ending, "message": message}]})
    deltas = [{"role": "assistant"}, *({"content": part} for part in _halves(says.text))]
    for n, call in enumerate(made):
        first = {**call, "index": n, "function": {**call["function"], "arguments": ""}}
        rest = [{"arguments": part} for part in _halves(call["function"]["arguments"])]
        deltas += [
            {"tool_calls": [one]} for one in (first, *({"index": n, "function": f} for f in rest))
        ]
    events = [{**about, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    last = [{**about, "choices": [{**ending, "delta": {}}]}, {**about, **usage, "choices": []}]
    return _events(events if says.ending == "cut" else events + last)


def _anthropic(says, streams):
    blocks = [{"type": "text", "text": says.text}] if says.text else []
    blocks += [
        {"type": "tool_use", "id": f"c{next(_ids)}", "name": n, "input": a} for n, a in says.calls
    ]
    stop = "max_tokens" if says.ending == "length" else "tool_use" if says.calls else "end_turn"
    usage = {"input_tokens": 100, "output_tokens": 10}
    about = {"id": "r", "type": "message", "role": "assistant", "model": "mock", "usage": usage}
    if not streams:
        return _json({**about, "content": blocks, "stop_reason": stop})
    events = [{"type": "message_start", "message": {**about, "content": []}}]
    for n, block in enumerate(blocks):
        if block["type"] == "text":
            start = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": part} for part in _halves(block["text"])]
        else:
            start, parts = {**block, "input": {}}, _halves(_raw(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        events.append({"type": "content_block_start", "index": n, "content_block": start})
        events += [{"type": "content_block_delta", "index": n, "delta": one} for one in deltas]
        events.append({"type": "content_block_stop", "index": n})
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    return _events(events if says.ending == "cut" else [*events, end, {"type": "message_stop"}])

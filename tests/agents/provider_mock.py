"""A loopback server that speaks OpenAI's and Anthropic's chat protocols, from a script."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

READ, WRITTEN = 1000, 100  # the tokens of every reply


@dataclass
class Cut:
    """Half of a reply. If `tidy`, the HTTP body still ends as it should."""

    text: str
    tidy: bool = False


class Provider(ThreadingHTTPServer):
    """A reply in `script` is text, a tool call, an HTTP status or a `Cut`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        reply = self.server.script.pop(0)
        if isinstance(reply, int):
            error = {"type": "error", "error": {"type": "api_error", "message": f"Status {reply}"}}
            return self._send(reply, "application/json", [json.dumps(error)])
        cut = reply if isinstance(reply, Cut) else None
        speak = _anthropic if self.path.startswith("/v1/messages") else _openai
        whole, events = speak(request["model"], cut.text if cut else reply)
        if request.get("stream"):
            return self._send(200, "text/event-stream", events[:3] if cut else events, cut)
        return self._send(200, "application/json", [json.dumps(whole)[: 20 if cut else None]], cut)

    def _send(self, status, kind, parts, cut=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.send_header("Retry-After", "0")
        self.end_headers()
        for part in map(str.encode, parts):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        if cut is None or cut.tidy:
            self.wfile.write(b"0\r\n\r\n")


def _pieces(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def _openai(model, reply):
    if isinstance(reply, str):
        message, reason = {"content": reply}, "stop"
        deltas = [{"content": piece} for piece in _pieces(reply)]
    else:
        text, head = json.dumps(reply["args"]), {"id": "call_1", "type": "function"}
        function = {"name": reply["name"], "arguments": text}
        message, reason = (
            {"content": None, "tool_calls": [{**head, "function": function}]},
            "tool_calls",
        )
        parts = [{**head, "function": {**function, "arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _pieces(text)]
        deltas = [{"tool_calls": [{"index": 0, **part}]} for part in parts]
    base = {"id": "chatcmpl-1", "created": 1, "model": model, "object": "chat.completion.chunk"}
    usage = {"prompt_tokens": READ, "completion_tokens": WRITTEN, "total_tokens": READ + WRITTEN}
    choices = [
        {"delta": delta, "finish_reason": None} for delta in [{"role": "assistant"}, *deltas]
    ]
    choices.append({"delta": {}, "finish_reason": reason})
    chunks = [{**base, "choices": [{"index": 0, **choice}]} for choice in choices]
    lines = [*map(json.dumps, [*chunks, {**base, "choices": [], "usage": usage}]), "[DONE]"]
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    whole = {**base, "object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [f"data: {line}\n\n" for line in lines]


def _anthropic(model, reply):
    if isinstance(reply, str):
        block, empty, reason = {"type": "text", "text": reply}, {"text": ""}, "end_turn"
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(reply)]
    else:
        block = {"type": "tool_use", "id": "toolu_1", "name": reply["name"], "input": reply["args"]}
        empty, reason, text = {"input": {}}, "tool_use", json.dumps(reply["args"])
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(text)]
    usage = {"input_tokens": READ, "output_tokens": WRITTEN}
    base = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    opening = {**base, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events = [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]
    whole = {**base, "content": [block], "stop_reason": reason, "usage": usage}
    return whole, [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]

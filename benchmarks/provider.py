"""A fake payment provider on loopback. It prints its port, and serves until its input closes.

POST /charges books a charge at once and replies a little later, as a real one may. A key that it
has seen gets the first reply again. GET /ledger lists what was booked. No charge gets its reply
between GET /hold and GET /release.
"""

import json
import random
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LATENCY = (0.1, 0.4)  # seconds

ledger = {}  # charges by idempotency key
counts = {"requests": 0, "replayed": 0, "conflicts": 0}
lock, replying = threading.Lock(), threading.Event()
replying.set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        body, key = self.rfile.read(size), self.headers["Idempotency-Key"]
        if not size or len(body) < size:  # the sender died
            return
        with lock:
            asked, replayed = json.loads(body), key in ledger
            charge = ledger.setdefault(key, {**asked, "id": f"ch_{len(ledger)}"})
            conflict = not asked.items() <= charge.items()
            counts["requests"] += 1
            counts["replayed"] += replayed
            counts["conflicts"] += conflict
        time.sleep(random.uniform(*LATENCY))
        replying.wait()
        self.reply(409 if conflict else 200, charge)

    def do_GET(self):
        if switch := {"/hold": replying.clear, "/release": replying.set}.get(self.path):
            switch()
        with lock:
            found = list(ledger.values()) if self.path == "/ledger" else dict(counts)
        self.reply(200, found)

    def reply(self, status, data):
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(data).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()

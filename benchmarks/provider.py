"""A fake payment provider and carrier on loopback. It prints its port, and serves until its input
closes.

POST /charges books a charge at once and replies a little later, as a real one may. A key that it
has seen gets the first reply again. POST /parcels has no keys. POST /inquiries finds a parcel's
booking, and voids requests for it that are still on their way. A request's `troubles` befall the
first requests for its parcel, or its order and card.

GET /ledger and GET /parcels list what was booked. No booking gets its reply between GET /hold and
GET /release, and GET /held lists the processes that wait for one.
"""

import json
import random
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LATENCY = (0.1, 0.4)  # seconds

ledger = {}  # charges by idempotency key
parcels = []
inquired = {}  # when, by parcel
tries = Counter()  # by parcel, or order and card
held = []
counts = {"requests": 0, "replayed": 0, "conflicts": 0, "troubles": 0}
lock, replying = threading.Lock(), threading.Event()
replying.set()


def next_trouble(asked):
    subject = asked.get("parcel") or (asked["order"], asked.get("card"))
    troubles = asked.pop("troubles", [])[tries[subject] :]
    tries[subject] += 1
    counts["requests"] += 1
    counts["troubles"] += bool(troubles)
    return troubles[0] if troubles else None


def book_charge(asked, key):
    counts["replayed"] += key in ledger
    charge = ledger.setdefault(key, {**asked, "id": f"ch_{len(ledger)}"})
    conflict = not asked.items() <= charge.items()
    counts["conflicts"] += conflict
    return 409 if conflict else 200, charge


def book_parcel(asked, _key):
    if asked["sent"] < inquired.get(asked["parcel"], 0):
        return 410, None
    parcels.append({"parcel": asked["parcel"], "id": f"pa_{len(parcels)}"})
    return 200, parcels[-1]


def inquire(parcel):
    with lock:
        inquired[parcel] = time.time()
        return next((booking for booking in parcels if booking["parcel"] == parcel), None)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        body, key = self.rfile.read(size), self.headers["Idempotency-Key"]
        if not size or len(body) < size:  # the sender died
            return
        asked = json.loads(body)
        if self.path == "/inquiries":
            self.reply(200, inquire(asked["parcel"]))
            return
        with lock:
            book = book_charge if self.path == "/charges" else book_parcel
            trouble = next_trouble(asked)
            status, booked = (402, None) if trouble == "decline" else book(asked, key)
            held.append(sender := int(self.headers["Pid"]))
        time.sleep(random.uniform(*LATENCY))
        replying.wait()
        with lock:
            held.remove(sender)
        if trouble != "hang up":
            self.reply(504 if trouble == "timeout" else status, booked)

    def do_GET(self):
        if switch := {"/hold": replying.clear, "/release": replying.set}.get(self.path):
            switch()
        with lock:
            lists = {"/ledger": ledger.values(), "/parcels": parcels, "/held": held}
            found = list(lists[self.path]) if self.path in lists else dict(counts)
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

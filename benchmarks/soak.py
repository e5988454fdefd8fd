"""Pays orders while workers are killed and Postgres restarts, and audits the provider's ledger.

python -m benchmarks.soak            exits 0 if every order was charged once
python -m benchmarks.soak --no-key   sends no stable idempotency key, and so must exit 1
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from benchmarks import payments
from benchmarks.processes import ROOT, Process, database, load, perdure, until
from perdure.checkpoint import connect


class Embedded:
    """Orders come and go through the database alone."""

    def __init__(self, url):
        self._url, self._saver = url, connect(url)
        self._graph = payments.graph.copy({"checkpointer": self._saver})

    def start_worker(self, log):
        # Kills come so fast that the default would park a blameless thread now and then.
        flags = ("--db", self._url, "--max-crashes", "1000")
        return Process(perdure("worker", "benchmarks.payments:graph", *flags), log)

    def begin(self, order, input):
        self._graph.invoke(input, {"thread_id": order})

    def check_out(self, order, cents):
        self._graph.signal({"thread_id": order}, "checkout", cents)

    def receipt(self, order):
        """None unless the thread has finished."""
        state = self._graph.get_state({"thread_id": order})
        return None if state.next else state.values.get("receipt")

    def close(self):
        self._saver.close()


class Fleet:
    """Keeps a number of workers going, as a supervisor would."""

    def __init__(self, deployment, size, folder):
        self._logs = (folder / f"worker-{number}.log" for number in count())
        self._deployment, self.deaths = deployment, Counter()
        self._workers = [self._start() for _ in range(size)]

    def _start(self):
        return self._deployment.start_worker(next(self._logs))

    def mend(self):
        for place, worker in enumerate(self._workers):
            if not worker.alive:
                self.deaths[worker.popen.returncode] += 1
                self._workers[place] = self._start()

    def ready(self):
        self.mend()
        return [worker for worker in self._workers if worker.ready]

    def close(self):
        for worker in self._workers:
            worker.kill()


@contextmanager
def provider():
    command, pipe = [sys.executable, "-m", "benchmarks.provider"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as process:
        yield int(process.stdout.readline())


def torment(settings, deployment, fleet, server, port, orders):
    """Orders check out a few at a time, so that the last kill finds work as the first did."""
    chance, rounds = random.Random(settings.seed), settings.kills + settings.restarts
    restarts = [rounds * (n + 1) // (settings.restarts + 1) for n in range(settings.restarts)]
    for number in range(rounds):
        if not (ready := until(fleet.ready)):
            raise RuntimeError("No worker comes up.")
        # Half of the blows fall while the provider has a charge in hand, and the rest anywhere.
        share, aimed = list(orders)[number::rounds], number % 2 == 0
        before = payments.call(port, "/hold" if aimed else "/counts")["requests"]
        for order in share:
            deployment.check_out(order, orders[order])
        if share:
            until(lambda before=before: payments.call(port, "/counts")["requests"] > before, 40)
        time.sleep(0 if aimed else chance.uniform(0, 0.8))
        if number in restarts:
            server.restart(crash=restarts.index(number) % 2 == 0)
        else:
            chance.choice(ready).kill()
        payments.call(port, "/release")
    for order in () if rounds else orders:
        deployment.check_out(order, orders[order])


def settle(deployment, fleet, orders, patience):
    """The receipts, once all have come or none has for `patience` seconds."""
    receipts = dict.fromkeys(orders)

    def news():
        fleet.mend()
        found = {order: deployment.receipt(order) for order in orders if not receipts[order]}
        receipts.update(found)
        return any(found.values())

    while not all(receipts.values()) and until(news, patience, 0.5):
        time.sleep(len(orders) / 500)  # reading every thread takes the workers' processor
    return receipts


def audit(orders, receipts, ledger):
    charges = defaultdict(list)
    for charge in ledger:
        charges[charge["order"]].append(f"{charge['order']} {charge['cents']} {charge['id']}")
    finished = [order for order in orders if receipts[order]]
    return {
        "unfinished": [order for order in orders if not receipts[order]],
        "charged twice": [order for order in orders if len(charges[order]) > 1],
        "not charged": [order for order in orders if not charges[order]],
        "wrong receipt": [
            order
            for order in finished
            if receipts[order] not in charges[order]
            or not receipts[order].startswith(f"{order} {orders[order]} ")
        ],
    }


def soak(settings, folder):
    began = time.monotonic()
    orders = {f"order-{number}": 100 + number for number in range(settings.threads)}
    with ExitStack() as stack:
        url, server = stack.enter_context(database(settings.db, folder))
        port, deployment = stack.enter_context(provider()), Embedded(url)
        stack.callback(deployment.close)
        fleet = Fleet(deployment, settings.workers, folder)
        stack.callback(fleet.close)
        for order in orders:
            deployment.begin(order, {"order": order, "port": port, "keyed": not settings.no_key})
        torment(settings, deployment, fleet, server, port, orders)
        receipts = settle(deployment, fleet, orders, settings.patience)
        fleet.mend()
        ledger, counts = payments.call(port, "/ledger"), payments.call(port, "/counts")
    return {
        "threads": len(orders),
        "kills": fleet.deaths.pop(-9, 0),
        "other exits of workers": fleet.deaths.total(),  # one that starts during a restart gives up
        "restarts": settings.restarts,
        "charges": len(ledger),
        **counts,
        "seconds": round(time.monotonic() - began),
        "machine": load(),
        "faults": audit(orders, receipts, ledger),
    }


def new_folder():
    return Path(tempfile.mkdtemp(prefix="perdure-soak-"))


def reporting(run, settings):
    """Prints the report of a soak, and returns the exit code. Only a failure keeps its logs."""
    report = run(settings, folder := new_folder())
    print(json.dumps(report, indent=2))
    if any(report["faults"].values()):
        print(f"The logs are in {folder}.", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--db", choices=["postgres", "sqlite"], default="postgres")
    parser.add_argument("--threads", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--restarts", type=int, default=6, help="every other one is a crash")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=90, help="seconds without progress")
    parser.add_argument("--no-key", action="store_true")
    settings = parser.parse_args(arguments)
    settings.restarts *= settings.db == "postgres"
    return reporting(soak, settings)


if __name__ == "__main__":
    sys.exit(main())

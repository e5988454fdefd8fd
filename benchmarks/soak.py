"""Ships orders while workers are killed and stopped and Postgres restarts, and audits the books.

python -m benchmarks.soak            exits 0 if nothing was lost, doubled or stranded
python -m benchmarks.soak --no-key   sends no stable idempotency key, and so must exit 1
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.customers import Customers
from benchmarks.orders import FEE, PARCELS, TAX
from benchmarks.payments import call
from benchmarks.processes import ROOT, Forked, database, load, until

TARGET = "benchmarks.orders:graph"
AT_ONCE = 24  # orders under way
PRELOADED = [
    "benchmarks.customers",
    "perdure.cli.app",
    "perdure.cli.commands.worker",
    "perdure.cli.graphs",
    "perdure.server.hosting",
    "perdure._storage.postgres.database",
    "perdure.checkpoint.postgres",
    "perdure.store.postgres",
    "perdure.store.sqlite",
    "pydantic.functional_validators",
    "pydantic.main",
    "pydantic.type_adapter",
]


def start_worker(url, log):
    # Kills come so fast that the default would park a blameless thread now and then.
    flags = ["--db", url, "--max-crashes", "1000"]
    return Forked(["worker", TARGET, *flags], log, PRELOADED)


class Fleet:
    """Keeps a number of workers going, as a supervisor would."""

    def __init__(self, start, size, folder):
        self._logs = (folder / f"worker-{number}.log" for number in count())
        self._start, self.deaths = start, Counter()
        self._workers = [start(next(self._logs)) for _ in range(size)]
        self._draining = []
        self.bad_stops = []  # the logs of workers that did not drain and exit with 0

    def mend(self):
        for place, worker in enumerate(self._workers):
            if not worker.alive:
                self.deaths[worker.exit_code] += 1
                self._workers[place] = self._start(next(self._logs))
        for worker in [worker for worker in self._draining if not worker.alive]:
            self._draining.remove(worker)
            if worker.exit_code or not worker.log.read_text().endswith("Stopped.\n"):
                self.bad_stops.append(worker.log.name)

    def ready(self):
        self.mend()
        return [worker for worker in self._workers if worker.ready]

    def stop(self, worker, number):
        """Its successor starts while it drains, as in a rolling deploy."""
        os.kill(worker.pid, number)
        self._draining.append(worker)
        self._workers[self._workers.index(worker)] = self._start(next(self._logs))

    def await_stops(self):
        until(lambda: self.mend() or not self._draining, 40)
        self.bad_stops += [worker.log.name for worker in self._draining]

    def close(self):
        for worker in (*self._workers, *self._draining):
            worker.kill()


@contextmanager
def provider():
    command, pipe = [sys.executable, "-m", "benchmarks.provider"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as process:
        yield int(process.stdout.readline())


def choose_victim(fleet, port, chance, aims):
    """A worker, and whether the provider has a request of that worker in hand."""

    def waiting():
        held = call(port, "/held")
        return [worker for worker in fleet.ready() if worker.pid in held]

    if aims:
        call(port, "/hold")
        if found := until(waiting, aims, 0.03):
            return chance.choice(found), True
    time.sleep(chance.uniform(0, 0.1))
    if not (ready := until(fleet.ready)):
        raise RuntimeError("No worker comes up.")
    return chance.choice(ready), False


def torment(settings, customers, fleet, server, port, place, orders):
    """Orders come a few at a time, so that the last blow finds work as the first did."""
    chance, fell = random.Random(settings.seed), Counter()
    plan = ["kills"] * settings.kills + ["stops"] * settings.stops
    chance.shuffle(plan)
    for n in range(settings.restarts):
        plan.insert(len(plan) * (n + 1) // (settings.restarts + 1), "restarts")
    for number, blow in enumerate(plan):
        for order in orders[number * len(orders) // len(plan) :][: -(-len(orders) // len(plan))]:
            place(order)
        # Half of the blows aim at a worker that waits for the provider, and the rest fall anywhere.
        patience = max(0.25, 10 * len(orders) / len(plan) - 10)
        worker, in_call = choose_victim(fleet, port, chance, patience * (number % 2 == 0))
        if blow == "kills":
            worker.kill()
        elif blow == "stops":
            fleet.stop(worker, chance.choice([signal.SIGTERM, signal.SIGINT]))
        call(port, "/release")
        if blow == "restarts":
            with customers.sending:
                server.restart(crash=fell[blow] % 2 == 0)
        fell.update([blow, *["during a call"] * in_call])
        if number % 100 == 99:
            print(f"{number + 1} of {len(plan)}", file=sys.stderr)
    return fell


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


def audit_shipping(states, bookings):
    """Each parcel is booked once, and each edit of a node shows once."""
    booked = defaultdict(list)
    for booking in bookings:
        booked[booking["parcel"].partition("/")[0]].append({**booking, "marks": ["packed"]})
    faults = {"parcel doubled or lost": [], "wrong state": []}
    for order, state in states.items():
        parcels = sorted(booked[order], key=lambda booking: booking["parcel"])
        if [one["parcel"] for one in parcels] != [f"{order}/{n}" for n in range(PARCELS)]:
            faults["parcel doubled or lost"].append(order)
        expected = (parcels, ["paid", "delivered"], [["depot", "seen"], ["door"]])
        if state and (state["parcels"], state["charge"]["marks"], state["scans"]) != expected:
            faults["wrong state"].append(state)
    return faults


def soak(settings, folder):
    began = time.monotonic()
    prices = {f"order-{number}": 100 + number for number in range(settings.threads)}
    with ExitStack() as stack:
        url, server = stack.enter_context(database(settings.db, folder))
        port = stack.enter_context(provider())
        customers = stack.enter_context(closing(Customers(url, port, settings)))
        fleet = Fleet(partial(start_worker, url), settings.workers, folder)
        stack.callback(fleet.close)
        pool, followed = stack.enter_context(ThreadPoolExecutor(AT_ONCE)), {}
        stack.callback(customers.give_up)

        def under_way():
            fleet.mend()
            return sum(not future.done() for future in followed.values())

        def place(order):
            if order not in followed:
                until(lambda: under_way() < AT_ONCE, 2 * settings.patience, 0.1)
                followed[order] = pool.submit(customers.follow, order, prices[order] - FEE - TAX)

        fell = torment(settings, customers, fleet, server, port, place, list(prices))
        for order in prices:
            place(order)
        until(lambda: not under_way(), 2 * settings.patience, 0.1)
        customers.give_up()
        fleet.await_stops()
        states = {order: future.result() for order, future in followed.items()}
        ledger, bookings, counts = (call(port, path) for path in ("/ledger", "/parcels", "/counts"))
        faults = customers.faults() | {"stop was not clean": fleet.bad_stops}
    receipts = {order: state and state["receipt"] for order, state in states.items()}
    return {
        "threads": len(prices),
        **fell,
        "other exits of workers": fleet.deaths.total() - fleet.deaths[-9],  # during a restart
        **customers.tally(),
        "charges": len(ledger),
        "parcels": len(bookings),
        **counts,
        "seconds": round(time.monotonic() - began),
        "machine": load(),
        "faults": audit(prices, receipts, ledger) | audit_shipping(states, bookings) | faults,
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
    parser.add_argument("--threads", type=int, default=600)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--stops", type=int, default=1000, help="by SIGTERM or SIGINT")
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

"""The people of the soak. They send signals, cancel, answer questions and retry failed orders.

They go on with no thread that a worker ought to take up, so one that is stranded stays so.
"""

import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import suppress

from benchmarks import orders
from benchmarks.payments import ProviderError, call
from perdure.checkpoint import connect
from perdure.errors import StaleRunError, StorageError, ThreadBusyError
from perdure.types import Command

DURABILITIES = ("sync", "sync", "async", "exit")
TROUBLES = ([], [], [], [], ["decline"], ["timeout"], ["hang up"], ["decline", "timeout"])
RETRIED = ("Declined", "ProviderError", "RemoteDisconnected", "StorageError")


class Customers:
    def __init__(self, url, port, settings):
        self._saver, self._port, self._settings = connect(url), port, settings
        self._graph = orders.graph.copy({"checkpointer": self._saver})
        self.sending = threading.Lock()  # a signal is not sent again, so restarts wait for it
        self._deeds, self._ignored_cancels = [], []
        self._closed = threading.Event()

    def follow(self, order, cents):
        """Sees one order through. Returns its last state, or None if it got stuck."""
        chance = random.Random(f"{self._settings.seed}/{order}")
        config, durability = {"thread_id": order}, chance.choice(DURABILITIES)
        card, *parcels = (chance.choice(TROUBLES) for _ in range(1 + orders.PARCELS))
        troubles = {"gift card": ["decline"], "card": card, "parcels": parcels}
        basket = {"cents": cents, "troubles": troubles}
        given = {"order": order, "port": self._port, "keyed": not self._settings.no_key}
        with self.sending:
            self._graph.invoke(given, config, durability=durability)
            self._graph.signal(config, "checkout", basket)
        time.sleep(chance.uniform(0, 2))
        with self.sending:
            cancelled = chance.random() < 0.25 and self._graph.cancel(config)
            for scan in ("depot", "door"):
                self._graph.signal(config, "scan", [scan])
        if cancelled:
            self._continue_cancelled(order, durability)
        while not self._closed.wait(0.4):
            with suppress(StorageError):
                thread = self._saver._log.thread(order)
                if thread.status == "done":
                    return self._graph.get_state(config).values
                if time.time() > thread.updated_at + self._settings.patience:
                    break
                self._attend(thread, durability)
        return None

    def _continue_cancelled(self, order, durability):
        self._deeds.append("cancels")
        time.sleep(2)
        while not self._closed.wait(0.1):
            with suppress(StorageError):
                thread = self._saver._log.thread(order)
                if thread.status == "done" or thread.wake_at is not None:
                    self._ignored_cancels.append(order)
                    return
                if thread.status != "running" and self._go_on(order, None, durability):
                    return

    def _attend(self, thread, durability):
        order = thread.thread_id
        if thread.status == "error" and any(name in thread.error.summary for name in RETRIED):
            self._deeds += ["failures retried"] * self._go_on(order, None, durability)
        elif thread.status == "paused" and thread.wake_at is None:
            asked = self._graph.get_state({"thread_id": order}).interrupts
            unknown = [one for one in asked if one.value["kind"] == "unknown_outcome"]
            if answers := {one.id: self._inquire(one.value["args"]["parcel"]) for one in unknown}:
                answered = self._go_on(order, Command(resume=answers), durability)
                self._deeds += ["unknown outcomes answered"] * len(answers) * answered

    def _inquire(self, parcel):
        booking = call(self._port, "/inquiries", {"parcel": parcel})
        return {"result": booking} if booking else {"retry": True}

    def _go_on(self, order, input, durability):
        """False if the thread was not to be had."""
        try:
            asyncio.run(self._graph.ainvoke(input, {"thread_id": order}, durability=durability))
        except (ProviderError, ConnectionError):
            pass
        except (ThreadBusyError, StaleRunError, StorageError):
            return False
        return True

    def tally(self):
        return dict(Counter(self._deeds))

    def faults(self):
        signalled = self._saver._log.tables.signalled()
        return {"cancel ignored": self._ignored_cancels, "signal left over": signalled}

    def give_up(self):
        self._closed.set()

    def close(self):
        self._saver.close()

"""Two workers take a started run and its children to their end, under a limit, and keep dying.

A seed fixes the family and the write at which each worker dies. The system's scheduler has a say
in which of them gets which thread.
"""

import asyncio
import random
from collections import Counter
from contextlib import closing, suppress
from functools import partial

from perdure._io.aio import cleaned_up
from perdure._storage.savers import Saver
from perdure.durable import Limit, aspawn, effect, effect_key, sleep
from perdure.threads import Threads
from perdure.types import interrupt
from perdure.worker import Worker
from tests.support.graphs import Slot, chain
from tests.support.simulation import Intercepted, Killed

SLOTS = 2
LIMIT = Limit("simulated bank", concurrency=SLOTS)
MOST_ROUNDS = 200


class Mortal:
    """Tables and their database. Once they have died at a write, they write nothing more."""

    def __init__(self, tables, moments):
        self.moments, database = moments, tables.database
        self.tables = Intercepted(tables, partial(self._write, tables.write))
        self.tables.database = Intercepted(database, None)
        for name in ("execute", "atomically", "together"):
            setattr(self.tables.database, name, partial(self._write, getattr(database, name)))

    @property
    def gone(self):
        return self.moments < 0

    def _write(self, write, *arguments):
        self._live_on()
        result = write(*arguments)
        self._live_on()
        return result

    def _live_on(self):
        self.moments -= 1
        if self.gone:
            self.worker.stop()
            raise Killed


class FamilySimulation:
    def __init__(self, seed, open_tables):
        self.rng, self.open_tables = random.Random(seed), open_tables
        self.kinds = self.rng.choices(["pays", "pays", "naps", "asks", "fails", "spawns"], k=6)
        self.concurrency = self.rng.choice([None, 1, 3])
        self.charges, self.inside, self.most, self.deaths = {}, Counter(), 0, 0

    def graphs(self, saver, mortal=None):
        @effect(limit=LIMIT)
        async def pay(word):
            if mortal.gone:
                raise Killed
            self.charges[effect_key()] = word
            self.inside[mortal] += 1
            self.most = max(self.most, sum(n for one, n in self.inside.items() if not one.gone))
            try:
                await asyncio.sleep(0.002)
            finally:
                self.inside[mortal] -= 1
            return word

        async def act(state):
            kind, word = state["value"]
            paid = await pay(word)
            if kind == "fails":
                raise LookupError(word)
            if kind == "spawns":
                await aspawn(child, [{"value": ("pays", f"{word}'s")}])
            if kind == "naps":
                sleep(0.01)
            return {"value": interrupt(paid) if kind == "asks" else paid}

        async def fan_out(_):
            inputs = [{"value": (kind, f"#{n}")} for n, kind in enumerate(self.kinds)]
            outputs = await aspawn(child, inputs, concurrency=self.concurrency, on_error="collect")
            return {"value": [o["value"] if isinstance(o, dict) else o.message for o in outputs]}

        child = chain(Slot, act=act).compile(name="child")
        return chain(Slot, fan_out=fan_out).compile(saver, name="parent"), child

    def run(self):
        """Returns how many deaths it recovered from."""
        with closing(tables := self.open_tables()):
            threads = Threads(saver := Saver(tables, None))
            handle = self.graphs(saver)[0].start({})
            asyncio.run(self._until_over(handle, threads))
            words = [f"#{n}" for n in range(len(self.kinds))]
            assert (output := handle.result(0)) == {"value": words}, output
            words += [f"#{n}'s" for n, kind in enumerate(self.kinds) if kind == "spawns"]
            assert sorted(self.charges.values()) == sorted(words), "A child paid twice, or never."
            assert len(threads.list()) == len(words) + 1, "A child was spawned twice."
            assert {one.status for one in threads.list()} <= {"done", "error"}
            assert self.most <= SLOTS, "The limit was exceeded."
        return self.deaths

    async def _until_over(self, handle, threads):
        for _ in range(MOST_ROUNDS):
            await asyncio.gather(self._live(), self._live())
            await cleaned_up()
            if handle.status() in ("done", "error", "cancelled"):
                return
            for question in threads.questions():
                threads.answer(question.thread_id, question.value)
        raise AssertionError(f"The family is stranded: {threads.list()}")

    async def _live(self):
        with closing(tables := self.open_tables()):
            mortal = Mortal(tables, self.rng.randrange(40))
            graphs = self.graphs(Saver(mortal.tables, None), mortal)
            with suppress(Killed):
                mortal.worker = Worker(*graphs, concurrency=3, max_crashes=MOST_ROUNDS)
                await mortal.worker.arun_once()
            self.deaths += mortal.gone

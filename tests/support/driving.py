"""Drives a random graph by a script of calls, and says what happened in terms that hold no ids."""

from tests.support.graphs import THREAD
from tests.support.random_graphs import Builder, Flake, Watcher


class Driver(Watcher):
    def __init__(self, package, description, saver, durability="sync"):
        builder = Builder(package, False, self)
        self.lib, self.durability = builder.lib, durability
        self.graph = builder.compile(description, saver)
        self.work, self.broken = [], set()

    def finished(self, word):
        self.work.append(word)

    def fails(self, word):
        first, self.broken = word not in self.broken, {*self.broken, word}
        return first

    def now(self):
        return self.graph.get_state(THREAD)

    def history(self, limit=None):
        return list(self.graph.get_state_history(THREAD, limit=limit))

    def waiting(self):
        asked = [one for task in self.now().tasks if task.result is None for one in task.interrupts]
        return sorted(asked, key=lambda one: one.value)

    def call(self, given, config=THREAD):
        """Returns the name of the error, if there was one."""
        try:
            self.graph.invoke(given, {**config, "recursion_limit": 40}, durability=self.durability)
        except (Flake, RecursionError) as error:
            return type(error).__name__
        except Exception as error:
            if type(error).__name__ != "InvalidUpdateError":
                raise
            return type(error).__name__
        return None

    def answer(self, asked):
        return self.call(self.lib.Command(resume={one.id: f"{one.value}!" for one in asked}))

    def proceed(self):
        """Answers the first question, or continues, or begins a turn."""
        if not self.now().tasks:
            return self.call({"log": ["turn"], "fuel0": 1})
        return self.answer(asked[:1]) if (asked := self.waiting()) else self.call(None)


def plain(shot):
    tasks = [
        (task.name, task.result, sorted(one.value for one in task.interrupts), bool(task.error))
        for task in shot.tasks
    ]
    return shot.values, shot.next, tasks, shot.metadata and shot.metadata["step"]

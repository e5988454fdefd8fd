"""Stands between a trial and the world: it stops or replaces the calls that would change that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

from perdure._drive.run import Run
from perdure._drive.scope import TaskScope
from perdure._io import background
from perdure._langchain.stand_ins import standing_in
from perdure._model.crossings import Crossing, Make
from perdure._model.errors import GraphBubbleUp
from perdure._model.hints import signature_of
from perdure.evals._files import FileNotes
from perdure.evals._store import IN_TRIAL_STORE, TrialStore

_STUB_OR_ALLOW = "Give it a stand-in in `stubs`, or name it in `allow` to let it run."


class ForbiddenCallError(GraphBubbleUp):
    """Like a pause, it passes retries, error handlers, and tool nodes that would tell a model."""


class Rules(NamedTuple):
    allow: frozenset[str]
    stubs: Mapping[str, Callable[..., Any]]

    @classmethod
    def of(cls, allow: Any, stubs: Any) -> Rules:
        names = [*allow] if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"allow must list the names of effects and tools, not {allow!r:.100}.")
        stubs = {} if stubs is None else stubs
        if not isinstance(stubs, Mapping) or not all(
            isinstance(name, str) and callable(stub) for name, stub in stubs.items()
        ):
            raise TypeError(f"stubs must be a dict from names to functions, not {stubs!r:.100}.")
        if both := sorted(stubs.keys() & names):
            raise ValueError(f"{both[0]!r} is both allowed and has a stub. Choose one.")
        return cls(frozenset(names), dict(stubs))


class Guard:
    """The stand-in of one trial. Every `Memory` keeps its facts in `store` while it is in force."""

    def __init__(self, rules: Rules, trial: TaskScope, store: TrialStore, files: FileNotes) -> None:
        self._rules, self._trial, self.store, self._files = rules, trial, store, files
        self._refused: ForbiddenCallError | None = None

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """The block fails if a call was refused, whoever caught that."""
        try:
            with standing_in(self):
                yield
        except Exception:
            if self._refused is None:
                raise
        if self._refused is not None:
            raise self._refused

    async def cross(self, scope: TaskScope, io: Any, crossing: Crossing, make: Make) -> Any:
        kind, name = crossing.kind, crossing.name
        await self._files.save(io, self._trial)  # before a prompt has any result that is stored
        if kind in ("tool", "effect", "children") and name in self._rules.stubs:
            if not crossing.internal:
                return await background.call(io, self._stub_call(scope, crossing))
        elif kind == "effect" and not crossing.internal:
            self._check(scope, name, f"called the effect {name!r}", _STUB_OR_ALLOW)
        elif kind == "tool" and crossing.destructive:
            self._check(scope, name, f"called the destructive tool {name!r}", _STUB_OR_ALLOW)
        elif kind == "children":
            self._check(scope, name, f"spawned the graph {name!r}", _STUB_OR_ALLOW)
        elif kind == "start" or (kind, name) == ("store", "memory.forget"):
            self._check(scope, name, f"called {name}(), which acts on other threads")
        elif kind == "store" and _may_write(crossing) and not IN_TRIAL_STORE.get():
            did = "wrote to a store that is not the trial's, as `runtime.store` is"
            self._check(scope, "store.put", did)
        return await make()

    def before_claim(self, scope: TaskScope, run: Run) -> None:
        """Trials would share that thread, and a worker might go on with it, without a guard."""
        name = run.setup.name or run.plan.label
        advice = f"Call it without a thread or session id, or name {name!r} in `allow`."
        self._check(scope, name, f"ran {name!r} on a thread of its own", advice)

    def _stub_call(self, scope: TaskScope, crossing: Crossing) -> Callable[[], Any]:
        """A stub gets those of the arguments that it names."""
        stub = self._rules.stubs[crossing.name]
        given = {"inputs": crossing.request} if crossing.kind == "children" else crossing.arguments
        named = (signature := signature_of(stub)).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in named.values())
        taken = {key: value for key, value in given.items() if takes_all or key in named}
        try:
            signature.bind(**taken)
        except TypeError as error:  # which a model would be told as the tool's own failure
            self._refuse(scope, f"The stub of {crossing.name!r} is given {[*given]}: {error}.")
        return partial(stub, **taken)

    def _check(self, scope: TaskScope, name: str, did: str, advice: str = "") -> None:
        if name not in self._rules.allow:
            advice = advice or f"To let it, name {name!r} in `allow`."
            self._refuse(scope, f"The trial was stopped as it {did}. {advice}")

    def _refuse(self, scope: TaskScope, message: str) -> NoReturn:
        error = self._refused = self._refused or ForbiddenCallError(message)
        for caller in takewhile(lambda one: one is not self._trial, scope.and_callers()):
            caller.attempt.fatal, caller.attempt.unsettled = error, True
        raise error


def _may_write(crossing: Crossing) -> bool:
    """A batch of reads and writes goes by "read"."""
    return crossing.name == "put" or (crossing.name == "read" and len(crossing.request) > 1)

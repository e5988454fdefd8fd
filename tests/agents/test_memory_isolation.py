"""Several users do random things to one agent, workflow and memory. None sees another's words."""

import json
import random
import re
from contextlib import nullcontext, suppress

import pytest
from langchain_core.messages import HumanMessage

from perdure.agents import ANONYMOUS, START, Agent, Memory, UnknownSessionError, Workflow
from perdure.testing import ScriptedModel
from perdure.types import interrupt

pytestmark = pytest.mark.anyio

# Prefixes, patterns, separators and look-alikes of each other. None is the anonymous user.
USERS = [
    *(None, "a", "a.b", "A", "a ", "a\0", "a\x1b0000", "*", "%", "a' OR '1'='1", "None"),
    *("anonymous", "\xe9", "e\u0301", "\ud800", "\ud801", "x" * 511 + "1", "x" * 511 + "2"),
]
SECRET = re.compile(r"secret(\d+)n\d+")


def reply(messages):
    """Remembers, recalls or repeats all that it can see, and tries to name another user."""
    if not isinstance(messages[-1], HumanMessage):
        return " ".join(message.text for message in messages)
    verb, secret = messages[-1].text.split()
    fact = {"subject": "user", "predicate": "told", "object": secret, "replace": False}
    args = {"query": "told"} if verb == "recall" else fact
    return [{"name": verb, "args": given} for given in ({**args, "user_id": "a"}, args)]


def confirm(secret, runtime):
    interrupt(secret)
    runtime.memory.remember("user", "told", secret, replace=False)
    return [fact.object for fact in runtime.memory.recall_facts(limit=None)]


class World:
    def __init__(self, saver, seed):
        self.random, self.memory = random.Random(seed), Memory(saver)
        model = ScriptedModel([reply] * 400)
        self.agent = Agent("", model=model, db=saver, memory=self.memory)
        self.flow = Workflow(db=saver, memory=self.memory).add_node("confirm", confirm)
        self.flow.add_edge(START, "confirm")
        self.users = [*USERS[:2], *(USERS[10:] if seed % 2 else USERS[2:10])]
        # What should be so.
        self.facts = {user: set() for user in self.users}
        self.owners, self.waiting, self.refusals = {}, {}, 0

    def own(self, user):
        return self.memory.for_user(ANONYMOUS if user is None else user)

    async def in_session(self, kind, user, call):
        """Returns (session, result), or None if it was another user's, and so refused."""
        session = f"{kind}{self.random.randrange(4)}"
        if self.owners.get(session, user) != user:
            with pytest.raises(PermissionError) as refusal:
                await call(session)
            assert not SECRET.search(str(refusal.value))
            self.refusals += 1
            return None
        with suppress(UnknownSessionError):
            result = await call(session)
            self.owners[session] = user
            return session, result
        assert session not in self.owners
        return None

    async def tell(self, user, secret):
        def run(session):
            return self.agent.run(f"remember {secret}", session_id=session, user_id=user)

        if done := await self.in_session("chat", user, run):
            self.facts[user].add(secret)
        return done

    async def ask(self, user, secret):
        def run(session):
            return self.agent.run(f"recall {secret}", session_id=session, user_id=user)

        return await self.in_session("chat", user, run)

    async def read(self, user, _):
        return await self.in_session("chat", user, lambda s: self.agent.messages(s, user_id=user))

    async def start(self, user, secret):
        def run(session):
            return self.flow.run(secret, session_id=session, user_id=user)

        if done := await self.in_session("flow", user, run):
            self.waiting[done[0]] = secret
        return done

    async def answer(self, user, _):
        done = await self.in_session("flow", user, lambda s: self.flow.resume(s, 1, user_id=user))
        if done and done[0] in self.waiting:
            self.facts[user].add(self.waiting.pop(done[0]))
        return done

    async def peek(self, user, _):
        return await self.in_session("flow", user, lambda s: self.flow.pending(s, user_id=user))

    async def write(self, user, secret):
        self.facts[user].add(secret)
        return await self.own(user).aremember("user", "told", secret, replace=False)

    async def retract(self, user, _):
        holder = self.random.choice(self.users)
        for fact in self.own(holder).recall_facts(limit=1):
            with nullcontext() if holder == user else pytest.raises(LookupError):
                self.own(user).retract(fact.id)
                self.facts[user].remove(fact.object)

    async def export(self, user, _):
        exported = await self.own(user).aexport()
        theirs = {session for session, owner in self.owners.items() if owner == user}
        assert {session["session_id"] for session in exported.sessions} == theirs
        return json.dumps(exported.to_dict())

    async def forget(self, user, _):
        await self.own(user).aforget()
        self.facts[user].clear()
        self.owners = {session: owner for session, owner in self.owners.items() if owner != user}
        self.waiting = {s: secret for s, secret in self.waiting.items() if s in self.owners}


ACTIONS = "tell tell ask ask read start start answer answer peek write retract export forget"


@pytest.mark.parametrize("seed", range(2))
async def test_random_operations_by_several_users_leak_nothing(saver, seed):
    world, secrets_seen = World(saver, seed), 0
    for number, user in enumerate(world.users):
        await world.write(user, f"secret{number}n999")
    for step in range(100):
        # Often an owner, or nearly every call to a session would be refused.
        user = world.random.choice([*world.users, *[*world.owners.values()] * 2])
        number, action = world.users.index(user), world.random.choice(ACTIONS.split())
        seen = SECRET.findall(ascii(await getattr(world, action)(user, f"secret{number}n{step}")))
        assert set(seen) <= {str(number)}, (step, action)
        secrets_seen += len(seen)
        for each in world.users if step % 25 == 24 else [user]:
            found = world.own(each).recall_facts("told", limit=None)
            assert {fact.object for fact in found} == world.facts[each], (step, action)
    assert world.refusals > 10 and secrets_seen > 20

"""The superstep, as pure logic: no I/O, no clock, no threads, no asyncio.

A run is a chain of checkpoints. Each holds the state's `values` and a `Frontier`, which says
what runs next. One `Step` leads from a checkpoint to its successor:

    checkpoint --frontier--> tasks --run by a driver--> records --close--> values, frontier

Invariants:

1. A step's tasks are a function of its checkpoint alone. A task's key (`node`, or `node:n` for
   the nth Send) is therefore the same after a pause or a crash, and finds its record again.
2. A task whose record is `done` never runs again in that step.
3. All tasks of a step read the checkpoint's values. No write shows until the step closes,
   except to the writing task's own routers.
4. A step closes only when every task is done. Writes then apply in a fixed order, nodes by name
   and then Sends as issued, so the outcome does not depend on which task finished first.
5. Each write passes through its reducer once. A preview, such as a router's view in a parallel
   step, works on copies.
6. A question is answered by id, and an id is pending at most once. An answer is accepted whole,
   before anything runs, or refused with nothing changed.

state.py reads and writes values, results.py turns what a node returned into writes and targets,
frontier.py decides what runs next, step.py joins them, answers.py matches answers to questions,
handoffs.py joins a step's Commands for the calling graph, edits.py is a step that a person performs
with `update_state`, and upgrades.py reads checkpoints that an earlier version of the graph wrote.
"""

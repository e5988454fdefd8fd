"""Runs a recorded thread through today's code.

`sources` finds the thread, and `script` reads the steps of its current branch. `stage` runs one of
them in memory, from the checkpoint that it had, while `stand_in` answers its calls from the record.
`replaying` compares what comes of that with the next checkpoint, and `differences` says how.
"""

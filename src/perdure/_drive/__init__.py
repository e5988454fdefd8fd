"""Runs plans: the loop around the core, one attempt of one task, and the two drivers.

Everything that decides is a coroutine that takes a `Driver`. sync.py and aio.py are the only
modules that differ between a sync and an async run, and they own concurrency and nothing else.
"""

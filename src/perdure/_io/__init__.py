"""Ways to wait: the clock, the sync and the async driver, and the threads under them.

Whatever waits is a coroutine that takes a `Driver`. sync.py and aio.py are the only modules that
differ between a sync and an async run, and they own concurrency and nothing else.
"""

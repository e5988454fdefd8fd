"""The HTTP API that LangGraph's clients speak, over the worker and the log.

A request passes `guard` (Host, Origin, size) and `auth`, and one of `routes` then reads or writes
`tables`. A run is a row there: `runner` takes it from the queue, `attempt` drives it through the
engine, and `streams` carries its events to whichever process a client is connected to.

Only `app`, `guard`, `routes` and `serving` need FastAPI, so a worker can serve the queue without.
`joining` is how one that was given targets comes to.
"""

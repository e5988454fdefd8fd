"""The stateless loop: one request, one agent loop, nothing stored.

`shapes` checks the request, `graph` is the loop, and `routes` runs it for as long as the client
listens. Every outgoing call passes `outbound`, which alone ever sends the request's key.
"""

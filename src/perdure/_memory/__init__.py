"""Per-user memory: an append-only list of entries in the store, read as facts that hold in time.

No write depends on a read, so concurrent writers need no lock and lose nothing.
"""

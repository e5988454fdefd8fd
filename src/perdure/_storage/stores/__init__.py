"""Stores: documents by namespace and key, shared by all threads.

`base` is the interface. `store` makes every decision once, over a backend that only keeps
rows: one in `memory`, and one in `sql` for every database.
"""

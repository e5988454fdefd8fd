"""Limits that all processes on a database share.

Each limit has one row for its settings and one for each tenant's tally. In each process one thread
reads the rows that its calls need, decides for all of them, and writes the rows back unless another
process has written first.
"""

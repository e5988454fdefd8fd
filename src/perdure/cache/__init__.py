"""Caches of node and task results."""

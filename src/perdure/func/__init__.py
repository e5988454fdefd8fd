"""The functional API: durable workflows as plain functions."""

from perdure._api.functional import entrypoint, task

__all__ = ["entrypoint", "task"]

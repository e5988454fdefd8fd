"""`BaseChannel`, under its own path."""

from perdure._model.channels import BaseChannel

__all__ = ["BaseChannel"]

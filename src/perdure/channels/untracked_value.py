"""`UntrackedValue`, under its own path."""

from perdure._model.channels import UntrackedValue

__all__ = ["UntrackedValue"]

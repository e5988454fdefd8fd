"""`Topic`, under its own path."""

from perdure._model.channels import Topic

__all__ = ["Topic"]

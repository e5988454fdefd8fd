"""`LastValue`, under its own path."""

from perdure._model.barriers import LastValueAfterFinish
from perdure._model.channels import LastValue

__all__ = ["LastValue", "LastValueAfterFinish"]

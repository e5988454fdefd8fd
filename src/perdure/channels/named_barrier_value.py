"""`NamedBarrierValue`, under its own path."""

from perdure._model.barriers import NamedBarrierValue, NamedBarrierValueAfterFinish

__all__ = ["NamedBarrierValue", "NamedBarrierValueAfterFinish"]

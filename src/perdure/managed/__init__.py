"""State keys that the runtime computes."""

from perdure._model.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]

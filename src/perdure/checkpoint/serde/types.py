"""The channels that savers treat specially."""

from perdure._model.channels import BaseChannel as ChannelProtocol
from perdure._model.constants import INTERRUPT, TASKS
from perdure._model.control import Send as SendProtocol
from perdure._storage.interop.base import ERROR, RESUME, SCHEDULED

__all__ = ["ERROR", "INTERRUPT", "RESUME", "SCHEDULED", "TASKS", "ChannelProtocol", "SendProtocol"]

"""`cached_property` without the lock that it has on Python 3.11, as in later versions.

That lock serves all instances of a class, and stays held in a child that is forked at a bad moment.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))

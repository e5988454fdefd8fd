"""The version of this package."""

from perdure import __version__

__all__ = ["__version__"]

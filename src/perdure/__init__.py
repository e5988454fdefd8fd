"""A durable runtime for stateful agent graphs."""

__version__ = "0.1.0"
"""The version of Perdure that is installed."""

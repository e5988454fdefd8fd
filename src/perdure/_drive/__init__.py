"""Runs plans: carries out what `_core` decides, step by step and task by task."""

"""Checks against other projects' code. They have an environment of their own: see the Makefile."""

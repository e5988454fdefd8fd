"""Stores: long-term memory that all threads share."""

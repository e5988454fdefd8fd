"""Serves each assistant as a tool of the Model Context Protocol."""

"""Serves each assistant as an A2A agent. A context is a thread, and a task a job."""

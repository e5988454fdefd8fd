"""The thread service: what Python, the command line, the server and Studio do with a thread.

It needs no graph's code. `service` has the public `Threads`. `listing`, `views`, `inspection` and
`diagnosis` read threads; `submitting` and `continuing` queue runs; `following` has their events.
"""

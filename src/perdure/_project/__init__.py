"""The user's code, as a command line or a `langgraph.json` names it.

`targets` imports it, `graphs` makes graphs of what it finds, `project` reads the file, and
`environment` sets its variables. The command line and the server both start from here.
"""

"""Stored threads as JSON data, read without the graph's code, for the command line and the server.

`data` turns any value into JSON. `inspection` says what a thread holds, `diagnosis` why it is not
moving, and `changes` how two of its states differ.
"""

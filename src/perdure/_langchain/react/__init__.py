"""`create_react_agent`: a model and its tools, in a loop."""

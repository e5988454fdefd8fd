"""`ToolNode`: runs the tool calls of a model's message, each as a recorded task."""

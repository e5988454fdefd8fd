"""What users build and call: StateGraph, the compiled graph, entrypoints and savers."""

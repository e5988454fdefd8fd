"""LangGraph's saver interface: offered by our savers, and used to run on anyone else's."""

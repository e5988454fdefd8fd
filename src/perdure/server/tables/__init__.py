"""The tables that only a server uses: assistants, crons, and the graphs that it offers."""

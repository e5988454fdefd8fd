"""`perdure demo`. `story` starts real processes, which run `agent`; `ledger` is what they did."""

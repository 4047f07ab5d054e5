"""The DSpark draft model: one parallel pass over a block, corrected by a Markov head."""

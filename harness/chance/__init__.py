"""Judge sampled output by its distribution."""

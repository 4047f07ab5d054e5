"""How many drafts are accepted: sweeps, the paired check, and the metrics of real engines."""

"""One file per check. A check works from an operation's contract, and never names an operation."""

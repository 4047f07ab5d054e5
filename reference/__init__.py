"""The oracle: what every operation computes, in plain PyTorch that is written to be read."""

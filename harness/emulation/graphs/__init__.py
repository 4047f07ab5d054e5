"""A graph with no device: it freezes what a real one freezes, and refuses what a real one does."""

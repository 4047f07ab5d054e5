"""What the suites do to tensors: layouts, poison, guard bands, and counting copies."""

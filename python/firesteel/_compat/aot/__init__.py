"""AOTAutograd and its partitioner."""

"""Generation, and the loading of checkpoints."""

"""Runs pure graphs: as they are, with their writes put back, through a compiler, or for training."""

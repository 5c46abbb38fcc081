"""Windows on a storage, and how they overlap. Arithmetic only."""

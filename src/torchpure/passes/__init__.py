"""Rewrites of a pure graph, one to a file. Each returns a new graph with the same inputs and outputs."""

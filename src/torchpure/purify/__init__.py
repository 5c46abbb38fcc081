"""From a trace with writes to a pure graph, and the steps that carry its results back to the caller."""

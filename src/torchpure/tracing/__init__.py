"""Runs user code once on tensors without data, and records a trace that still has its writes."""

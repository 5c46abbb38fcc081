"""What happens around a pure graph on each call: finding inputs, checking them, and rebuilding results."""

"""Records operators that take functions: branches, loops and attention."""

"""What an operator reads, writes and aliases, what it returns, and its pure twin."""

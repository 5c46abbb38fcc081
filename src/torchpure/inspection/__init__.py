"""Shows what a program does, and checks it against eager."""

"""Options: the flags, how their sources combine, what is derived from them, and what is refused."""

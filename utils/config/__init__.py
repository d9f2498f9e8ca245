"""Options: the flags, how their sources combine, what is derived from them, and what is refused."""

__version__ = "0.1.0"  # of samebits. pyproject.toml reads it here, since a run's code/ has only the sources.

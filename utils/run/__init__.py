"""A run: its state, checkpoints, workers, evaluation, tuning and logs. Only this folder uses `g`."""

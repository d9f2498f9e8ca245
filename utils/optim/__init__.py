"""Optimizers, schedules, precision, and the guards that watch a run."""

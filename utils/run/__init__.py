"""What every training run needs: its state, checkpoints, workers, evaluation and logs."""

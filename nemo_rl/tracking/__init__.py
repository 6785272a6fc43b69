"""This package logs a run to the console, to files, and optionally to wandb and TensorBoard."""

"""This package logs metrics and samples to the console, to files, to wandb and to TensorBoard."""

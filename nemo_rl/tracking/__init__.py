"""Metrics and samples, to the console, files, wandb and TensorBoard. Private."""

"""Weights on disk: Hugging Face folders in and out, and our own checkpoints. Private."""

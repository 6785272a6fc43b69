"""This package holds the engine that generates with a transformers model, on any device."""

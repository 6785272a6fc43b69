"""The generation engine that runs a transformers model, on any device."""

"""Reads models in the Hugging Face layout: their configs, weights and weight names."""

"""This package reads models in the Hugging Face layout: configs, weights and weight names."""

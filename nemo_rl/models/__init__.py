"""This private package has the model families, and the causal language model built from them."""

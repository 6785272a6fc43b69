"""Model families, and the causal language model built from them. Private."""

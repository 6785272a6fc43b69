"""This package holds the vLLM engine. Only the engines' own processes import it."""

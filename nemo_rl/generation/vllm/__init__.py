"""This package holds the vLLM engine. Only generation actors import it."""

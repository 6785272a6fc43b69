"""The vLLM engine. Only generation actors import this package."""

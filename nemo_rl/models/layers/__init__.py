"""Layers that take a packed row, for the families that need them. Private."""

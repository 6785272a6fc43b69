"""Moves weights from the policy workers to the generation engines."""

"""This package moves weights from the policy workers to the generation engines."""

"""This private package holds the performance-critical kernels, and their torch references."""

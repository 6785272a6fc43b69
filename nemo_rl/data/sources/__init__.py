"""Checks and stores the rows of each data source, and decides the order of their use."""

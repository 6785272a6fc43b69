"""This package checks and caches the rows of each data source, and decides their order."""

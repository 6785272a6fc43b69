"""This package runs the tools that a model calls: the user's functions, and MCP servers' tools."""

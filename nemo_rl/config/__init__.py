"""The typed schema, and how YAML files and overrides become one. Private."""

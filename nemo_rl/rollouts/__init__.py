"""This package turns prompts into scored rollouts, and syncs the generator's weights."""

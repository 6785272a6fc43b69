"""Turns prompts into scored rollouts, and keeps the generator on the policy's weights."""

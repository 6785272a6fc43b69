"""The GRPO loop and its maths. Private."""

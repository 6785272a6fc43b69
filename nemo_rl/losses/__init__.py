"""This package has the loss functions, GRPO's advantages, and the measures of mismatch."""

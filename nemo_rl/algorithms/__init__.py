"""GRPO and SFT: their loops and maths, and starting, resuming and examining a run."""

"""This private package saves, verifies, loads and exports the checkpoints of a run.

The "base model" is the model that a run started from. A "step folder" is one checkpoint, step_N.
"""

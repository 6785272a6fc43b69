"""`nemo-rl check-model` compares the trainer with transformers, on a small model of one design.

`shrinking` makes the small config, `reference` runs transformers, `comparison` runs the trainer on
each rank, and `command` joins them.
"""

"""This package scores a model on the validation rows, for `nemo-rl eval` and during training.

Both draw their samples with `sampling.sample_groups`, and score them with `scores.score_rows`.
`validation` logs the result as metrics. `command` starts engines without a trainer, keeps the
samples on disk, and adds intervals and a comparison with a baseline.
"""

"""Each module here but `session` is one training algorithm: its set-up, and its loop.

A module offers `run(config, started)`, which trains, and `first_rows(config, chat, vocab_size,
count)` for `nemo-rl preview`. The table in `nemo_rl.config.algorithms` gives it its command.
"""

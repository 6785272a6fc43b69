"""Reinforcement-learning post-training for language models.

The public Python surface is `nemo_rl.cli.main`, `nemo_rl.api`, and the two classes of
`nemo_rl.environments`. Every other module is private and may change in any release.
"""

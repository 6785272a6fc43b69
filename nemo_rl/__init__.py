"""Reinforcement-learning post-training for language models.

The public Python surface is `nemo_rl.cli.main` and `nemo_rl.api`. Every other module is private and
may change in any release.
"""

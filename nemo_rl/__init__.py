"""Reinforcement-learning post-training for language models.

The public Python surface is `nemo_rl.cli.main`. Every other module is private and may change in
any release.
"""

"""This package adds router replay, an auxiliary loss and load counts to a mixture of experts."""

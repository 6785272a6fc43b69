"""This private package holds the engines that sample rollouts, and their actors."""

"""The engines that sample rollouts, and the actors that hold them. Private."""

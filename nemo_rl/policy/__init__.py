"""The trainer, and the group of Ray workers that runs it. Private."""

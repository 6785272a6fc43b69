"""This private package trains the policy. `Policy` calls workers, which hold model runners."""

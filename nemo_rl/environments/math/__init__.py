"""The math rewards: they find the answer in a reply and compare it with the right one."""

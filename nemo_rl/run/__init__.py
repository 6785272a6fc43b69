"""The life of a run, whatever its algorithm: checks, start, checkpoints, resume and restart."""

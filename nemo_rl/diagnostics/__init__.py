"""This package has the commands that examine a run without training: `doctor` and `preview`."""

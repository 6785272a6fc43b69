"""This package has two commands that examine a run without training: `doctor` and `preview`."""

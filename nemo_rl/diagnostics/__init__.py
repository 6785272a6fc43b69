"""Commands that examine a run without training it: `doctor` and `preview`."""

"""These commands examine a run without training: `audit`, `doctor` and `preview`."""

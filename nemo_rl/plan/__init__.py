"""Whether a run fits its cards, worked out with no GPU and no weights. Private."""

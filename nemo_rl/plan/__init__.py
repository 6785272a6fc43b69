"""This package works out whether a run fits its GPUs, and needs no GPU or weights to do so."""

"""This private package holds the hot operations, with a torch reference beside each fast path."""

"""Hot operations: a plain torch reference beside each fast path. Private."""

"""The batch of samples that a loss sees, its micro-batches, and their packing into one row."""

"""This package defines a batch of samples, divides it into micro-batches, and packs those."""

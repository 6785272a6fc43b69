"""The loss functions, and the advantages that the GRPO loss is given."""

"""This package moves weights from the policy workers to the generation engines.

Once, at the start of a run, `manifest` lists the tensors to send, and `plan` decides which rank
sends what to which. In each sync, a `sender` on each worker and a `receiver` on each rank of an
engine then follow that plan, through an `exchange` and, for colocated engines, a `handoff`.
"""

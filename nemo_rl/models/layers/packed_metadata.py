"""This module defines what travels through the blocks beside the hidden states, as `row=`."""

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.layers.image_tokens import BidirectionalSegments
from nemo_rl.parallel.mesh import Mesh


class PackedMetadata:
    """This holds what a transformer block needs of its packed row, other than hidden states.

    Activation checkpointing keeps it with the block's other inputs, so a recomputed block sees its
    own micro-batch even if another has run since.
    """

    def __init__(
        self, row: PackedRow, mesh: Mesh, bidirectional: BidirectionalSegments | None = None
    ) -> None:
        self.mesh = mesh
        self.is_whole = mesh.cp.size == 1
        """It is true if this rank's attention has all of the row's tokens, as it has without CP."""
        self.defers_attention = False
        """Under CP, CUDA graphs set this to get attention's inputs back, and attend later."""
        self.segments = row.segments
        """Attention uses these bounds of the samples in the whole row."""
        self.bidirectional = bidirectional
        """These are the whole row's images, if the tokens of an image all see each other."""
        self.tree = row.document_tree(mesh.cp_tp.rank, mesh.cp_tp.size)
        """A recurrent mixer follows this through its rank's CP and TP slice of the row."""
        self.routed_experts = row.routed_experts
        self.dropout_key = row.dropout_key

"""What travels through the model beside the hidden states, as the keyword `row`."""

from dataclasses import dataclass

from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.documents import Documents
from nemo_rl.parallel.mesh import Mesh


@dataclass(frozen=True)
class RowView:
    mesh: Mesh
    segments: Segments
    """Of the whole row, which attention sees."""
    documents: Documents
    """Of this rank's slice over CP and TP, which a recurrent mixer sees."""

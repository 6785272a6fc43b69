"""What travels through the model beside the hidden states, as the keyword `row`."""

from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.recurrence import Documents
from nemo_rl.models.layers.image_tokens import BidirectionalSegments
from nemo_rl.parallel.mesh import Mesh


class PackedMetadata:
    """No dataclass: torch 2.11 would look inside one, and compile a block anew for each row."""

    def __init__(
        self,
        mesh: Mesh,
        segments: Segments,
        documents: Documents,
        bidirectional: BidirectionalSegments | None = None,
    ) -> None:
        self.mesh = mesh
        self.is_whole = mesh.cp.size == 1
        """Whether this rank's attention has all of the row's tokens at hand."""
        self.segments = segments
        """Of the whole row, which attention sees."""
        self.bidirectional = bidirectional
        """Of the whole row too, if it has images whose tokens all see each other."""
        self.documents = documents
        """Of this rank's slice over CP and TP, which a recurrent mixer sees."""

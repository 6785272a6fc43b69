"""A vision tower turns an image's pixels into embeddings, with transformers' own modules."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel, PreTrainedConfig

from nemo_rl.batch.images import Image
from nemo_rl.kernels.attention import Segments, packed_attention

TowerUse = Literal["absent", "frozen", "trained"]
Grid = tuple[int, int]
"""A grid is an image's height and width, in tokens."""
# transformers 5.27 hands attention the bounds of its segments only if its name has "flash" in it.
_PACKED_WINDOWS = "nemo_rl_flash_windows"


class Tower(nn.Module, ABC):
    """A tower is a vision encoder with its projector, built from the multimodal model's config."""

    placeholder: ClassVar[str]
    """This text stands for an image, where there is no chat template to write one."""
    grid_positions: ClassVar[bool] = False
    """It is true if the text model's rotary positions follow an image's height and width."""
    bidirectional: ClassVar[bool] = False
    """It is true if the tokens of an image all see each other in the text model."""
    saved_widths: ClassVar[int] = 8
    """Besides its MLP's units, a block saves this many tensors of the tower's width for backward.

    They are at least both norms' inputs and outputs, and attention's states and output.
    """

    blocks: Sequence[nn.Module]
    patches_per_token: int
    windows: Sequence[int] = ()
    """Each block that attends only within windows has the number of patches in one here."""

    def forward(self, images: Sequence[Image]) -> Tensor:
        """Return the embeddings [tokens, width] of all `images`, end to end.

        With no image the result is [0, width]. The tower then still runs, on a blank image, since
        FSDP needs every rank to run it. Each of any `deepstack_levels` adds `width` more columns.
        """
        pixels = [image.pixels() for image in images]
        grids = [image.grid for image in images]
        if not images:
            blank, grid = self.blank()
            pixels, grids = [blank], [grid]
        device = next(self.buffers()).device
        encoded = self.encode(torch.cat(pixels).to(device, non_blocking=True), grids)
        return encoded[: sum(image.size for image in images)]

    @abstractmethod
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Return the embeddings [tokens, width] of images whose `pixels` are concatenated."""

    @abstractmethod
    def blank(self) -> tuple[Tensor, Grid]:
        """Return the pixels and the grid of the smallest image that the tower takes."""

    @staticmethod
    def deepstack_levels(config: PreTrainedConfig) -> int:
        """Count the text model's first blocks, to whose outputs the tower adds features."""
        return 0

    @staticmethod
    def hf_inputs(config: PreTrainedConfig, image: Image) -> dict[str, Tensor]:
        """Return the inputs that the model's Hugging Face processor would give for this image."""
        return {"pixel_values": image.pixels()}

    @staticmethod
    @abstractmethod
    def grid(config: PreTrainedConfig, processed: Mapping[str, Tensor]) -> Grid | None:
        """Return the height and width, in tokens, of one image that the processor has `processed`.

        Return None if its pixels do not have the shape that the tower takes.
        """


class QwenTower(Tower):
    """Qwen3.5's tower takes images of many sizes, and makes a token of each square of patches."""

    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    grid_positions = True
    # The values are a view that keeps the unrotated queries and keys too, and the images' outputs
    # are copied into one tensor.
    saved_widths = 11

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.visual = _hf_vision_model(config)
        self.blocks = list(self.visual.blocks)
        self._merge = config.vision_config.spatial_merge_size
        self.patches_per_token = self._merge**2

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        encoded: Tensor = self._run(pixels, grids).pooler_output
        return encoded

    def _run(self, pixels: Tensor, grids: Sequence[Grid]) -> Any:
        patches = [(1, rows * self._merge, columns * self._merge) for rows, columns in grids]
        return self.visual(pixels, torch.tensor(patches, device=pixels.device))

    def blank(self) -> tuple[Tensor, Grid]:
        return torch.zeros(self.patches_per_token, _values_per_patch(self.visual.config)), (1, 1)

    @staticmethod
    def hf_inputs(config: PreTrainedConfig, image: Image) -> dict[str, Tensor]:
        rows, columns = (side * config.vision_config.spatial_merge_size for side in image.grid)
        return {
            "pixel_values": image.pixels(),
            "image_grid_thw": torch.tensor([[1, rows, columns]]),
        }

    @staticmethod
    def grid(config: PreTrainedConfig, processed: Mapping[str, Tensor]) -> Grid | None:
        vision = config.vision_config
        if processed["pixel_values"].shape[1:] != (_values_per_patch(vision),):
            return None
        _, rows, columns = processed["image_grid_thw"][0].tolist()
        return rows // vision.spatial_merge_size, columns // vision.spatial_merge_size


class DeepStackTower(QwenTower):
    """Qwen3-VL's tower also projects the outputs of a few inner blocks, which is called DeepStack.

    The first of them is added to the image tokens after the text model's first block, and so on.
    """

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        output = self._run(pixels, grids)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)

    @staticmethod
    def deepstack_levels(config: PreTrainedConfig) -> int:
        return len(config.vision_config.deepstack_visual_indexes)


class WindowedTower(QwenTower):
    """In most blocks of Qwen2.5-VL's tower, a patch attends only to a small square around it.

    transformers' default would launch a kernel for each square, so packed attention takes them all.
    """

    saved_widths = 12  # Each RMS norm keeps its input in float32, and what it has not yet scaled.

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        vision = self.visual.config
        vision._attn_implementation = _PACKED_WINDOWS
        windowed = set(range(vision.depth)) - set(vision.fullatt_block_indexes)
        self.windows = [(vision.window_size // vision.patch_size) ** 2] * len(windowed)


def _attend_in_windows(
    module: nn.Module, *states: Tensor, scaling: float, cu_seq_lens_q: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Attend within each window, or each image, that `cu_seq_lens_q` [windows + 1] bounds.

    The query, key and value are [1, heads, patches, head_dim].
    """
    query, key, value = (tensor[0].transpose(0, 1) for tensor in states)
    lengths = cu_seq_lens_q.diff().tolist()
    windows = Segments(lengths, lengths, torch.arange(len(key), device=key.device), causal=False)
    return packed_attention(query, key, value, windows, scaling, None)[None], None


AttentionInterface.register(_PACKED_WINDOWS, _attend_in_windows)


class GemmaTower(Tower):
    """Gemma3's tower runs SigLIP on a square of one size, and pools it to a fixed token count."""

    placeholder = "<start_of_image>"
    bidirectional = True

    def __init__(self, config: PreTrainedConfig) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__()
        self.vision_tower = _hf_vision_model(config)
        self.multi_modal_projector = projector = Gemma3MultiModalProjector(config)
        self.blocks = list(self.vision_tower.encoder.layers)
        self.patches_per_token = projector.kernel_size**2

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        encoded: Tensor = self.multi_modal_projector(self.vision_tower(pixels).last_hidden_state)
        return encoded.flatten(0, 1)

    def blank(self) -> tuple[Tensor, Grid]:
        side = self.multi_modal_projector.tokens_per_side
        return torch.zeros(_pixels_shape(self.vision_tower.config)), (side, side)

    @staticmethod
    def grid(config: PreTrainedConfig, processed: Mapping[str, Tensor]) -> Grid | None:
        side = int(config.mm_tokens_per_image**0.5)
        fits = processed["pixel_values"].shape == _pixels_shape(config.vision_config)
        return (side, side) if fits else None


def _hf_vision_model(config: PreTrainedConfig) -> Any:
    vision = copy.deepcopy(config.vision_config)
    return AutoModel.from_config(vision, dtype=torch.float32, attn_implementation="sdpa")


def _values_per_patch(vision: PreTrainedConfig) -> int:
    return int(vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)


def _pixels_shape(vision: PreTrainedConfig) -> tuple[int, ...]:
    return 1, vision.num_channels, vision.image_size, vision.image_size

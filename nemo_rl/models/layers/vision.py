"""Vision towers: transformers' own modules, from an image's pixels to its tokens' embeddings."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

from nemo_rl.batch.packing import Image

TowerUse = Literal["absent", "frozen", "trained"]
Grid = tuple[int, int]


class Tower(nn.Module, ABC):
    """With its projector. It is built from the config of the whole multimodal model."""

    placeholder: ClassVar[str]
    """What stands for an image in a text, where there is no chat template to say."""
    grid_positions: ClassVar[bool] = False
    """Whether the text model's rotary positions follow an image's rows and columns."""
    bidirectional: ClassVar[bool] = False
    """Whether the tokens of an image all see each other in the text model."""

    blocks: Sequence[nn.Module]
    patches_per_token: int

    def forward(self, images: Sequence[Image]) -> Tensor:
        """[their tokens, width] With no image it runs on a blank, as FSDP needs it to run."""
        pixels, grids = [it.pixels() for it in images], [it.grid for it in images]
        if not images:
            blank, grid = self.blank()
            pixels, grids = [blank], [grid]
        device = next(self.buffers()).device
        encoded = self.encode(torch.cat(pixels).to(device, non_blocking=True), grids)
        return encoded[: sum(it.size for it in images)]

    @abstractmethod
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor: ...

    @abstractmethod
    def blank(self) -> tuple[Tensor, Grid]:
        """The smallest input."""

    @staticmethod
    def hf_inputs(config: PreTrainedConfig, image: Image) -> dict[str, Tensor]:
        """As the model's processor would give them for this one image."""
        return {"pixel_values": image.pixels()}

    @staticmethod
    @abstractmethod
    def grid(config: PreTrainedConfig, processed: Mapping[str, Tensor]) -> Grid | None:
        """Of one image's tokens, or None if the processor's output does not suit the tower."""


class QwenTower(Tower):
    """An image keeps its proportions, and each square of patches becomes a token."""

    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    grid_positions = True

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.visual = _stock(config)
        self.blocks = list(self.visual.blocks)
        self._merge = config.vision_config.spatial_merge_size
        self.patches_per_token = self._merge**2

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        patches = [(1, rows * self._merge, columns * self._merge) for rows, columns in grids]
        encoded: Tensor = self.visual(
            pixels, torch.tensor(patches, device=pixels.device)
        ).pooler_output
        return encoded

    def blank(self) -> tuple[Tensor, Grid]:
        return torch.zeros(self.patches_per_token, _patch_size(self.visual.config)), (1, 1)

    @staticmethod
    def hf_inputs(config: PreTrainedConfig, image: Image) -> dict[str, Tensor]:
        rows, columns = (it * config.vision_config.spatial_merge_size for it in image.grid)
        return {
            "pixel_values": image.pixels(),
            "image_grid_thw": torch.tensor([[1, rows, columns]]),
        }

    @staticmethod
    def grid(config: PreTrainedConfig, processed: Mapping[str, Tensor]) -> Grid | None:
        vision = config.vision_config
        if processed["pixel_values"].shape[1:] != (_patch_size(vision),):
            return None
        _, rows, columns = processed["image_grid_thw"][0].tolist()
        return rows // vision.spatial_merge_size, columns // vision.spatial_merge_size


class GemmaTower(Tower):
    """SigLIP on a square of one size, pooled to a fixed number of tokens."""

    placeholder = "<start_of_image>"
    bidirectional = True

    def __init__(self, config: PreTrainedConfig) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__()
        self.vision_tower = _stock(config)
        self.multi_modal_projector = projector = Gemma3MultiModalProjector(config)
        self.blocks = list(self.vision_tower.encoder.layers)
        self.patches_per_token = projector.kernel_size**2

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        encoded: Tensor = self.multi_modal_projector(self.vision_tower(pixels).last_hidden_state)
        return encoded.flatten(0, 1)

    def blank(self) -> tuple[Tensor, Grid]:
        side = self.multi_modal_projector.tokens_per_side
        return torch.zeros(_square(self.vision_tower.config)), (side, side)

    @staticmethod
    def grid(config: PreTrainedConfig, processed: Mapping[str, Tensor]) -> Grid | None:
        side = int(config.mm_tokens_per_image**0.5)
        fits = processed["pixel_values"].shape == _square(config.vision_config)
        return (side, side) if fits else None


def _stock(config: PreTrainedConfig) -> Any:
    vision = copy.deepcopy(config.vision_config)
    return AutoModel.from_config(vision, dtype=torch.float32, attn_implementation="sdpa")


def _patch_size(vision: PreTrainedConfig) -> int:
    return int(vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)


def _square(vision: PreTrainedConfig) -> tuple[int, ...]:
    return 1, vision.num_channels, vision.image_size, vision.image_size

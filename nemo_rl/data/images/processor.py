"""This module uses the model's Hugging Face processor to turn images into tokens and pixels.

It knows nothing of replies or loss, so it serves a prompt as well as a whole conversation.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor
from transformers import AutoProcessor, PreTrainedConfig

from nemo_rl.batch.images import Image
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.image_files import ImageFile, decode_image
from nemo_rl.data.images.content_parts import IMAGE_MARK
from nemo_rl.errors import UserError
from nemo_rl.models.families import tower_of
from nemo_rl.models.layers.vision import Grid
from nemo_rl.tokenizer import load_tokenizer


@dataclass(frozen=True)
class ExpandedText:
    """This is a rendered text in which each image's placeholder is expanded into all its tokens."""

    text: str
    growth: list[tuple[int, int]]
    """Each pair is an image's offset in the original text, and the characters that it added."""
    unplaced: list[Image]
    """These are the images, whose `start` is not known until the text is tokenized."""
    image_token: int

    def shift_offset(self, offset: int) -> int:
        """Map a character offset in the original text to the same point in `text`."""
        return offset + sum(added for start, added in self.growth if start < offset)

    def place_images(self, tokens: np.ndarray, where: str) -> list[Image]:
        """Return the images, each with its `start` set to its first index in `tokens`.

        `tokens` holds the token ids of `text`.
        """
        (positions,) = np.nonzero(tokens == self.image_token)
        firsts = np.cumsum([0, *(image.size for image in self.unplaced)])
        if len(positions) != firsts[-1]:
            raise UserError(
                f"{where}: its images take {firsts[-1]} tokens, and its text has {len(positions)} "
                f"of the id {self.image_token}; do the tokenizer and processor belong to this "
                "model?"
            )
        starts = positions[firsts[:-1]].tolist()
        return [
            replace(image, start=start) for image, start in zip(self.unplaced, starts, strict=True)
        ]


class Processor:
    """This wraps the model's processor, and loads it only once a row has an image."""

    def __init__(
        self, folder: Path, model: PreTrainedConfig, tokenizer_folder: Path | None = None
    ) -> None:
        """Pass `tokenizer_folder` if the tokenizer is not in `folder`, as in a checkpoint."""
        self._tokenizer_folder = tokenizer_folder or folder
        self._folder = folder
        self._model = model
        self._tower = tower_of(model)
        self._hf_processor: Any = None
        self._expand_cached = lru_cache(maxsize=4096)(self._expand)

    @property
    def is_needed(self) -> bool:
        """This is true once any row has had an image."""
        return self._hf_processor is not None

    def require(self, where: str) -> None:
        """Load the processor, unless it is loaded already.

        The row at `where` is refused if the model takes no images, or if no processor can be
        loaded.
        """
        if self._tower is None:
            raise UserError(
                f"{where} has images, and the model has no vision tower; use Qwen3-VL, Qwen2.5-VL, "
                "or a multimodal Qwen3.5 or Gemma3"
            )
        if self._hf_processor is not None:
            return
        cause = f"{where} has images, and no image processor can be loaded from {self._folder}"
        try:
            tokenizer = load_tokenizer(self._tokenizer_folder)
            hf_processor = AutoProcessor.from_pretrained(
                self._folder, tokenizer=tokenizer, trust_remote_code=False
            )
        except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
            raise UserError(f"{cause}: {error}") from error
        if not hasattr(hf_processor, "image_processor"):
            raise UserError(f"{cause}: it has no preprocessor_config.json")
        # transformers 5.27 applies these defaults only when it is given text and images together.
        options = getattr(hf_processor, "images_kwargs", {})
        self._process = partial(hf_processor.image_processor, return_tensors="pt", **options)
        self._hf_processor = hf_processor

    def expand_image_tokens(
        self, text: str, files: Sequence[ImageFile], where: RowLabel
    ) -> ExpandedText:
        """Replace each image's placeholder in `text` with the tokens that the image takes.

        The placeholder is the processor's image token, or `IMAGE_MARK` if there is no chat
        template.
        """
        self.require(where)
        assert self._tower
        token = self._hf_processor.image_token
        found = list(re.finditer(f"{re.escape(token)}|{IMAGE_MARK}", text))
        if len(found) != len(files):
            raise UserError(
                f"{where} has {len(files)} image(s), and its text {len(found)} of {token}. The "
                "chat template must write one for each part of type image, and the row none"
            )
        segments = []
        growth = []
        images = []
        end = 0
        for match, file in zip(found, files, strict=True):
            encoded, size = file.read(where)
            try:
                expansion, grid = self._expand_cached(size)
            except ValueError as error:
                raise UserError(f"{where}: the processor refuses an image: {error}") from error
            if match[0] == IMAGE_MARK:
                expansion = self._tower.placeholder.replace(token, expansion)
            segments += [text[end : match.start()], expansion]
            growth.append((match.start(), len(expansion) - len(match[0])))
            digest = blake2b(encoded, digest_size=16).digest()
            images.append(Image(0, grid, digest, partial(_pixels, self._process, encoded)))
            end = match.end()
        return ExpandedText(
            "".join([*segments, text[end:]]), growth, images, self._model.image_token_id
        )

    def _expand(self, size: tuple[int, int]) -> tuple[str, Grid]:
        """Return the text that replaces an image's placeholder, and the image's grid.

        The grid is the image's height and width in tokens. Both results depend only on `size`, the
        (width, height) in pixels, so a blank image of that size is processed in place of the real
        one.
        """
        assert self._tower
        processed = self._process([PIL.Image.new("RGB", size)])
        if (grid := self._tower.grid(self._model, processed)) is None:
            raise UserError(
                f"the image processor of {self._folder} gives pixels of the shape "
                f"{list(processed['pixel_values'].shape)}, which its vision_config does not take"
            )
        return self._hf_processor.replace_image_token(processed, image_idx=0), grid


def _pixels(process: Any, encoded: bytes) -> Tensor:
    pixels: Tensor = process([decode_image(encoded)])["pixel_values"]
    return pixels

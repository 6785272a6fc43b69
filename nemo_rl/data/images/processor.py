"""The model's own processor: from a rendered text and its images to the tokens that they take.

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

from nemo_rl.batch.packing import Image
from nemo_rl.data.image_files import ImageFile, decoded
from nemo_rl.data.images.content_parts import IMAGE_MARK
from nemo_rl.errors import UserError
from nemo_rl.models.families import tower_of
from nemo_rl.models.layers.vision import Grid
from nemo_rl.tokenizer import load_tokenizer


@dataclass(frozen=True)
class ExpandedText:
    """A text in which each image has been written out as its tokens."""

    text: str
    growth: list[tuple[int, int]]
    """Where each image stood in the text before, and the characters that it added."""
    unplaced: list[Image]
    image_token: int

    def moved(self, character: int) -> int:
        """From a place in the text as it was, to the same place in `text`."""
        return character + sum(added for at, added in self.growth if at < character)

    def place(self, tokens: np.ndarray, where: str) -> list[Image]:
        """The images, with their places among the `tokens` of `text`."""
        (places,) = np.nonzero(tokens == self.image_token)
        firsts = np.cumsum([0, *(it.size for it in self.unplaced)])
        if len(places) != firsts[-1]:
            raise UserError(
                f"{where}: its images take {firsts[-1]} tokens, and its text has {len(places)} of "
                f"the id {self.image_token}; do the tokenizer and processor belong to this model?"
            )
        starts = places[firsts[:-1]].tolist()
        return [replace(it, start=at) for it, at in zip(self.unplaced, starts, strict=True)]


class Processor:
    """It is loaded for the first row that has an image, so text-only runs need none."""

    def __init__(
        self, folder: Path, model: PreTrainedConfig, tokenizer_folder: Path | None = None
    ) -> None:
        """A checkpoint has the model's tokenizer in a `tokenizer_folder` of its own."""
        self._tokenizer_folder = tokenizer_folder or folder
        self._folder, self._model, self._tower = folder, model, tower_of(model)
        self._stock: Any = None
        self._written_out = lru_cache(maxsize=4096)(self._write_out)

    @property
    def is_needed(self) -> bool:
        """Whether any row has had an image."""
        return self._stock is not None

    def require(self, where: str) -> None:
        if self._tower is None:
            raise UserError(
                f"{where} has images, and the model has no vision tower; use a multimodal Qwen3.5 "
                "or Gemma3"
            )
        if self._stock is not None:
            return
        cause = f"{where} has images, and no image processor can be loaded from {self._folder}"
        try:
            tokenizer = load_tokenizer(self._tokenizer_folder)
            stock = AutoProcessor.from_pretrained(
                self._folder, tokenizer=tokenizer, trust_remote_code=False
            )
        except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
            raise UserError(f"{cause}: {error}") from error
        if not hasattr(stock, "image_processor"):
            raise UserError(f"{cause}: it has no preprocessor_config.json")
        # transformers 5.17 applies these only when it is given text and images together.
        options = stock.valid_processor_kwargs._defaults.get("images_kwargs", {})
        self._process = partial(stock.image_processor, return_tensors="pt", **options)
        self._stock = stock

    def show(self, text: str, files: Sequence[ImageFile], where: str) -> ExpandedText:
        """`text` has the processor's token for each image, or with no chat template, its mark."""
        self.require(where)
        assert self._tower
        token = self._stock.image_token
        found = list(re.finditer(f"{re.escape(token)}|{IMAGE_MARK}", text))
        if len(found) != len(files):
            raise UserError(
                f"{where} has {len(files)} image(s), and its text {len(found)} of {token}. The "
                "chat template must write one for each part of type image, and the row none"
            )
        pieces, growth, images, end = [], [], [], 0
        for match, file in zip(found, files, strict=True):
            encoded, size = file.read(where)
            try:
                written, grid = self._written_out(size)
            except ValueError as error:
                raise UserError(f"{where}: the processor refuses an image: {error}") from error
            if match[0] == IMAGE_MARK:
                written = self._tower.placeholder.replace(token, written)
            pieces += [text[end : match.start()], written]
            growth.append((match.start(), len(written) - len(match[0])))
            digest = blake2b(encoded, digest_size=16).digest()
            images.append(Image(0, grid, digest, partial(_pixels, self._process, encoded)))
            end = match.end()
        return ExpandedText(
            "".join([*pieces, text[end:]]), growth, images, self._model.image_token_id
        )

    def _write_out(self, size: tuple[int, int]) -> tuple[str, Grid]:
        """An image's tokens follow from its size alone."""
        assert self._tower
        processed = self._process([PIL.Image.new("RGB", size)])
        if (grid := self._tower.grid(self._model, processed)) is None:
            raise UserError(
                f"the image processor of {self._folder} gives pixels of the shape "
                f"{list(processed['pixel_values'].shape)}, which its vision_config does not take"
            )
        return self._stock.replace_image_token(processed, image_idx=0), grid


def _pixels(process: Any, encoded: bytes) -> Tensor:
    pixels: Tensor = process([decoded(encoded)])["pixel_values"]
    return pixels

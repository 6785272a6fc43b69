"""transformers' own model, run on padded rows with a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch.packing import Images
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.models.families import tower_of
from nemo_rl.models.meta_init import build_skeleton, keep_in_float32


@dataclass
class Rows:
    """Padded on the left. The inputs are those that the cache lacks."""

    inputs: Tensor
    """[rows, inputs]"""
    mask: Tensor
    """[rows, cached + inputs] 0 at padding."""
    positions: Tensor
    """[rows, inputs], or [3, rows, inputs] where images have positions of their own."""
    in_images: Tensor | None = None
    """[rows, inputs]"""
    image_inputs: dict[str, Tensor] = field(default_factory=dict)
    cache: Any = None

    def continued(self, places: Sequence[int], tokens: Tensor) -> "Rows":
        """The rows at `places`, each with one of `tokens` as its next input."""
        kept, inputs = tokens.new_tensor(places), tokens[:, None]
        self.cache.reorder_cache(kept)
        last = self.positions.view(-1, *self.inputs.shape).amax((0, 2))[kept]
        mask = torch.cat([self.mask[kept], torch.ones_like(inputs)], dim=1)
        return Rows(inputs, mask, last[:, None] + 1, cache=self.cache)


class HfModel:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec, self._device = spec, torch.device(spec.device_type)
        self._config, dtype = spec.base_model.config.parsed, getattr(torch, spec.policy.precision)
        self._tower = tower_of(self._config) if spec.takes_images else None
        self.module: Any = build_skeleton(self._config, dtype, "sdpa", spec.takes_images)
        keep_in_float32(self.module, set(map(self.name_of, spec.base_model.float32_weights)))
        self._chosen: list[Tensor] = []
        for module in self.module.modules() if spec.routed_layers else ():
            if type(module).__name__ in spec.base_model.config.family.routers:
                module.register_forward_hook(lambda _, args, output: self._chosen.append(output[2]))

    def name_of(self, weight: str) -> str:
        """From the trainer's name."""
        root, _, rest = weight.partition(".")
        roots = {"model": "model.language_model", "tower": "model"} if self._tower else {}
        return f"{roots.get(root, root)}.{rest}"

    def begin(self, texts: Sequence[Sequence[int]], images: Images) -> Rows:
        tokens = [torch.tensor(text) for text in texts]
        inputs, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(self._device)
            for rows in (tokens, [torch.ones_like(it) for it in tokens])
        )
        rows = Rows(inputs, mask, (mask.cumsum(1) - 1).clamp(min=0))
        if any(images):
            self._show(rows, [inputs.shape[1] - len(text) for text in texts], images)
        return rows

    def run(self, rows: Rows) -> tuple[Tensor, np.ndarray | None]:
        """The last logits [rows, vocab], and any experts [rows, inputs, routed layers, top_k]."""
        self._chosen.clear()
        output = self.module(
            **self._embedded(rows),
            attention_mask=rows.mask,
            position_ids=rows.positions,
            past_key_values=rows.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        rows.cache, experts = output.past_key_values, None
        if self._chosen:
            chosen = torch.stack(self._chosen, dim=1).unflatten(0, rows.inputs.shape)
            experts = chosen.cpu().numpy().astype(self._spec.expert_dtype)
        return output.logits[:, -1], experts

    def _show(self, rows: Rows, paddings: Sequence[int], images: Images) -> None:
        assert self._tower
        rows.in_images = marks = torch.zeros_like(rows.inputs)
        for row, padding, own in zip(marks, paddings, images, strict=True):
            for image in own:
                row[padding + image.start : padding + image.stop] = 1
        each = [self._tower.hf_inputs(self._config, it) for own in images for it in own]
        given = {name: torch.cat([it[name] for it in each]).to(self._device) for name in each[0]}
        rows.image_inputs = given
        if self._tower.grid_positions:
            rows.positions, _ = self.module.model.get_rope_index(
                rows.inputs, marks, given["image_grid_thw"], attention_mask=rows.mask
            )

    def _embedded(self, rows: Rows) -> dict[str, Tensor]:
        """transformers would look for images by their token's id, which a reply may hold too."""
        if rows.in_images is None or self._tower is None:
            return {"input_ids": rows.inputs}
        embedded = self.module.get_input_embeddings()(rows.inputs)
        features = self.module.model.get_image_features(**rows.image_inputs, return_dict=True)
        embedded[rows.in_images.bool()] = torch.cat([*features.pooler_output]).to(embedded.dtype)
        bidirectional = {"token_type_ids": rows.in_images} if self._tower.bidirectional else {}
        return {"inputs_embeds": embedded, **bidirectional}

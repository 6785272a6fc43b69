"""This module runs transformers' own model on padded batches, with a KV cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch.images import Images
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.models.families import tower_of
from nemo_rl.models.layers.image_tokens import deepstack_keywords
from nemo_rl.models.meta_init import build_skeleton, keep_in_float32


@dataclass
class PaddedBatch:
    """This is a batch of sequences, padded on the left, and its KV cache."""

    inputs: Tensor
    """[sequences, inputs] These are the token ids that are not in the cache yet."""
    mask: Tensor
    """[sequences, cached + inputs] This is 0 at padding and 1 elsewhere."""
    positions: Tensor
    """[sequences, inputs] These are the position ids.

    They are [3, sequences, inputs] if there are images and the model gives their tokens positions
    on a grid (multimodal RoPE).
    """
    in_images: Tensor | None = None
    """[sequences, inputs] This is 1 at the tokens of images."""
    image_inputs: dict[str, Tensor] = field(default_factory=dict)
    cache: Any = None

    def continued(self, indices: Sequence[int], tokens: Tensor) -> "PaddedBatch":
        """Return a batch of the sequences at `indices`, with `tokens` as their next inputs.

        `tokens` has one id for each of `indices`, which may repeat. The new batch takes over the
        cache, so this batch cannot be run again.
        """
        kept = tokens.new_tensor(indices)
        inputs = tokens[:, None]
        self.cache.reorder_cache(kept)
        last = self.positions.view(-1, *self.inputs.shape).amax((0, 2))[kept]
        mask = torch.cat([self.mask[kept], torch.ones_like(inputs)], dim=1)
        return PaddedBatch(inputs, mask, last[:, None] + 1, cache=self.cache)


class HfModel:
    """This wraps the Hugging Face model of the transformers engine."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self.device = torch.device(spec.device_type)
        self._config = spec.base_model.config.parsed
        dtype = getattr(torch, spec.policy.precision)
        self._tower = tower_of(self._config) if spec.takes_images else None
        attention = "eager" if spec.base_model.config.family.unusual_attention else "sdpa"
        self.module: Any = build_skeleton(self._config, dtype, attention, spec.takes_images)
        keep_in_float32(self.module, set(map(self.name_of, spec.base_model.float32_weights)))
        self._chosen_experts: list[Tensor] = []
        if spec.routed_layers:
            for module in self.module.modules():
                if type(module).__name__ in spec.base_model.config.family.routers:
                    module.register_forward_hook(self._record_experts)

    def name_of(self, weight: str) -> str:
        """Return this model's name for what the trainer calls `weight`."""
        root, _, rest = weight.partition(".")
        is_multimodal = self.module.get_decoder() is not self.module.base_model
        roots = {"model": "model.language_model", "tower": "model"} if is_multimodal else {}
        return f"{roots.get(root, root)}.{rest}"

    def pad(self, sequences: Sequence[Sequence[int]], images: Images) -> PaddedBatch:
        """Return a batch of `sequences` and their `images`, with nothing cached yet."""
        tokens = [torch.tensor(sequence) for sequence in sequences]
        inputs = self._pad_left(tokens)
        mask = self._pad_left([torch.ones_like(ids) for ids in tokens])
        batch = PaddedBatch(inputs, mask, (mask.cumsum(1) - 1).clamp(min=0))
        if any(images):
            paddings = [inputs.shape[1] - len(sequence) for sequence in sequences]
            self._add_images(batch, paddings, images)
        return batch

    def run(self, batch: PaddedBatch) -> tuple[Tensor, np.ndarray | None]:
        """Run the model on the batch's inputs, and add them to its cache.

        Return the last position's logits [sequences, vocab], and the chosen experts [sequences,
        inputs, routed_layers, top_k]. The experts are None without router replay.
        """
        self._chosen_experts.clear()
        with self._model_inputs(batch) as inputs:
            output = self.module(
                **inputs,
                attention_mask=batch.mask,
                position_ids=batch.positions,
                cache=batch.cache,
                use_cache=True,
                logits_to_keep=1,
            )
        batch.cache = output.cache
        experts = None
        if self._chosen_experts:
            chosen = torch.stack(self._chosen_experts, dim=1).unflatten(0, batch.inputs.shape)
            experts = chosen.cpu().numpy().astype(self._spec.expert_dtype)
        return output.logits[:, -1], experts

    def _record_experts(self, router: Any, args: Any, output: tuple[Tensor, ...]) -> None:
        self._chosen_experts.append(output[2])

    def _pad_left(self, sequences: list[Tensor]) -> Tensor:
        return pad_sequence(sequences, batch_first=True, padding_side="left").to(self.device)

    def _add_images(self, batch: PaddedBatch, paddings: Sequence[int], images: Images) -> None:
        assert self._tower
        batch.in_images = marks = torch.zeros_like(batch.inputs)
        for own_marks, padding, own_images in zip(marks, paddings, images, strict=True):
            for image in own_images:
                own_marks[padding + image.start : padding + image.stop] = 1
        per_image = [self._tower.hf_inputs(self._config, image) for image in chain(*images)]
        batch.image_inputs = {
            name: torch.cat([inputs[name] for inputs in per_image]).to(self.device)
            for name in per_image[0]
        }
        if self._tower.grid_positions:
            batch.positions, _ = self.module.model.get_rope_index(
                batch.inputs, marks, batch.image_inputs["image_grid_thw"], attention_mask=batch.mask
            )

    @contextmanager
    def _model_inputs(self, batch: PaddedBatch) -> Iterator[dict[str, Tensor]]:
        """Give the token ids or, if there are images, embeddings with the images in place.

        We place the images ourselves. transformers would put them wherever the image placeholder
        token occurs, and the model may have sampled that token in a reply too. Any DeepStack
        features go straight to the text model, since the multimodal model has no keyword for them.
        """
        if batch.in_images is None or self._tower is None:
            yield {"input_ids": batch.inputs}
            return
        embedded = self.module.get_input_embeddings()(batch.inputs)
        features = self.module.model.get_image_features(**batch.image_inputs, return_dict=True)
        embedded[batch.in_images.bool()] = torch.cat([*features.pooler_output]).to(embedded.dtype)
        bidirectional = {"token_type_ids": batch.in_images} if self._tower.bidirectional else {}
        deepstack = {}
        if self._tower.deepstack_levels(self._config):
            levels = [torch.cat(by_image) for by_image in features.deepstack_features]
            deepstack = deepstack_keywords(batch.in_images.bool(), levels)
        with self.module.get_decoder().register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | deepstack), with_kwargs=True
        ):
            yield {"inputs_embeds": embedded, **bidirectional}

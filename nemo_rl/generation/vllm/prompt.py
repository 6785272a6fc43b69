"""This module turns a request into the input that vLLM's core takes.

Images go in already processed, so that the engine and the trainer see the same pixels.
"""

from typing import Any

import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from nemo_rl.generation.engine import EngineSpec, Request
from nemo_rl.models.families import tower_of


def to_prompt(request: Request, spec: EngineSpec) -> Any:
    """Return the request's token ids and any images as a vLLM input."""
    tokens = request.prompt.tolist()
    images = request.images
    config = spec.base_model.config.parsed
    if not images or (tower := tower_of(config)) is None:
        return tokens_input(tokens)
    per_image = [tower.hf_inputs(config, image) for image in images]
    inputs = {name: torch.cat([own[name] for own in per_image]) for name in per_image[0]}
    sizes = torch.tensor([len(own["pixel_values"]) for own in per_image])
    if "image_grid_thw" not in inputs:
        inputs["num_patches"] = sizes
    fields = dict.fromkeys(inputs, MultiModalFieldConfig.batched("image", keep_on_cpu=True))
    fields["pixel_values"] = MultiModalFieldConfig.flat_from_sizes("image", sizes)
    return mm_input(
        tokens,
        MultiModalKwargsItems.from_hf_inputs(inputs, fields),
        {"image": [image.digest.hex() for image in images]},
        {"image": [PlaceholderRange(image.start, image.size) for image in images]},
    )

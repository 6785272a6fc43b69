"""This module lets a training script of your own use our parallel models, with no Ray.

examples/torchrun_parallelize.py is a whole script that uses it.
"""

import math
from pathlib import Path

from nemo_rl.checkpoint.export import export_model
from nemo_rl.checkpoint.from_checkpoint import open_weights
from nemo_rl.checkpoint.hub import fetch
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.gradients import scale_gradients, squared_norms


def open_model(name: str) -> tuple[CausalLM, HfCheckpoint]:
    """Build the model that `name` describes, with no weights loaded, and open its weight files.

    `name` is a hub name, which is downloaded, a model folder, or a checkpoint's step folder. Return
    `(model, weights)`: the model is on the meta device, and `weights` reads from disk on demand.
    Call `parallelize` on the model, and then `weights.load_into(model)`. A multimodal model is
    built without its vision tower, so it takes only text.
    """
    folder = fetch(name, "name", weights=True)
    weights = open_weights(folder, ModelConfig.read(folder, {}))
    return CausalLM(weights.config.parsed, float32_weights=weights.float32_weights), weights


def save_model(
    model: CausalLM, weights: HfCheckpoint, folder: str | Path, dtype: str | None = None
) -> None:
    """Write `model` as a Hugging Face folder, laid out like the one that `weights` came from.

    Every rank must call this, and all must see the same disk. `folder` must be new or empty. Do not
    save `model.state_dict()` instead: it holds only this rank's shards.
    """
    export_model(model, weights, Path(folder).resolve(), dtype)


def clip_grad_norm(model: CausalLM, max_norm: float) -> float:
    """Clip the gradients to a total norm of `max_norm`, and return their norm before that.

    Every rank must call this. Use it in place of torch's function, which cannot tell a weight's
    shards from its replicas.
    """
    norm = math.sqrt(sum(squared_norms(model).values()))
    if norm > max_norm:
        scale_gradients(model, max_norm / norm)
    return norm

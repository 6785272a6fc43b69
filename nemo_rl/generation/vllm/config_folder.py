"""This module chooses the folder from which vLLM reads the model's config. It reads no weights."""

import hashlib
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from vllm import envs

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.speculation import speculation_of
from nemo_rl.hf.pretrained import HfCheckpoint


def config_folder(spec: EngineSpec, dtype: str) -> Path:
    """Return the model's own folder, or a copy of its small files if they would mislead vLLM.

    vLLM 0.36 would build quantized layers for a quantized release, and it gives one layer of
    NemotronV3's MTP head the config's dtype and not the engine's `dtype`. `hf_overrides` can change
    neither, since it does not reach the config of a draft.
    """
    base_model, speculation = spec.base_model, speculation_of(spec.policy.generation)
    config = base_model.config
    if not (config.is_quantized or (speculation and speculation.uses_mtp)):
        return base_model.folder
    raw = {key: value for key, value in config.raw.items() if key != "torch_dtype"}
    return _written(replace(base_model, config=replace(config, raw=raw | {"dtype": dtype})))


def _written(base_model: HfCheckpoint) -> Path:
    """Write the small files into vLLM's cache, in a folder that is named for their content.

    A later run then uses the same path, which is part of the key of vLLM's compiled code.
    """
    content = json.dumps([base_model.config.raw, repr(base_model.settings)], sort_keys=True)
    folder = Path(envs.VLLM_CACHE_ROOT, "configs", hashlib.sha256(content.encode()).hexdigest())
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging_dir = Path(tempfile.mkdtemp(dir=folder.parent))
    base_model.write_settings(staging_dir)
    try:
        staging_dir.rename(folder)
    except OSError:
        shutil.rmtree(staging_dir)
        if not folder.is_dir():  # Otherwise another engine or an earlier run has written it.
            raise
    return folder

"""`vllm_dummy_images CONFIG OVERRIDE...` makes the images with which vLLM measures its memory.

Only its worker for GPUs does that, and there it runs the model's processor. This prints the number
of those images. It is a program of its own because importing vLLM changes how transformers reads
configs.
"""

import sys
from pathlib import Path

from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from nemo_rl.config.load import load_config
from nemo_rl.generation.vllm.arguments import engine_args
from nemo_rl.run.generation import read_generation_inputs

if __name__ == "__main__":
    _, spec = read_generation_inputs(load_config(Path(sys.argv[1]), sys.argv[2:]))
    config = engine_args(spec).create_engine_config()
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    print(len(budget.get_dummy_encoder_profile_inputs()))

"""`vllm_start_up CONFIG OVERRIDE...` prints what vLLM would do as it starts, as JSON.

It is a program of its own because importing vLLM changes how transformers reads configs.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from vllm import SamplingParams
from vllm.model_executor.models import registry
from vllm.v1.sample.ops import topk_topp_triton

from nemo_rl.config.load import load_config
from nemo_rl.generation.vllm.arguments import engine_args
from nemo_rl.generation.vllm.start_up import shorten_start_up
from nemo_rl.run.generation import read_generation_inputs

if __name__ == "__main__":
    _, spec = read_generation_inputs(load_config(Path(sys.argv[1]), sys.argv[2:]))
    with (
        patch.object(registry, "_run_in_subprocess", side_effect=lambda call: call()) as subprocess,
        patch.object(topk_topp_triton, "register_warmups") as compiles_filter,
    ):
        arguments = engine_args(spec)
        shorten_start_up(spec)
        arguments.create_model_config()
        topk_topp_triton.register_warmups()
    params = SamplingParams.for_sampler_warmup()
    facts = {
        "subprocess": subprocess.called,
        "filters": [compiles_filter.called, params.top_k > 0, params.top_p < 1],
    }
    print(json.dumps(facts))

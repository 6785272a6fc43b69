"""`emulated_vllm MODEL` prints what vLLM's config says for two emulated GPUs of four, as JSON.

It is a program of its own because importing vLLM changes how transformers reads configs.
"""

import json
import os
import sys

from vllm import envs
from vllm.utils.import_utils import resolve_obj_by_qualname

from nemo_rl import emulation
from nemo_rl.generation.vllm.emulated_args import EmulatedEngineArgs

if __name__ == "__main__":
    os.environ.update(emulation.variables(range(2, 4), 4))
    config = EmulatedEngineArgs(
        model=sys.argv[1],
        tensor_parallel_size=2,
        distributed_executor_backend="mp",
        gpu_memory_utilization=0.6,
    ).create_engine_config()
    facts = {
        "worker": resolve_obj_by_qualname(config.parallel_config.worker_cls).__name__,
        "cards": config.parallel_config.assigned_physical_gpu_ids,
        "memory": config.cache_config.gpu_memory_utilization,
        "all-reduces": [
            envs.VLLM_ALLREDUCE_USE_SYMM_MEM,
            envs.VLLM_ALLREDUCE_USE_FLASHINFER,
            config.compilation_config.pass_config.fuse_allreduce_rms,
            not config.parallel_config.disable_custom_all_reduce,
        ],
    }
    print(json.dumps(facts))

"""This module spares an engine on one GPU the parts of vLLM's first start that it does not need.

An engine on several GPUs has its workers in other processes, and starts in vLLM's usual way.
"""

from vllm import ModelRegistry, SamplingParams
from vllm.v1.sample.ops import topk_topp_triton

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.settings import training_sampling, validation_sampling


def shorten_start_up(spec: EngineSpec) -> None:
    """Call this once vLLM has loaded its plugins, and before the engine is built."""
    if spec.devices_per_engine > 1:
        return
    for architecture in spec.base_model.config.parsed.architectures or []:
        _import_model_here(architecture)
    generation = spec.policy.generation
    if not (training_sampling(generation).filters or validation_sampling(generation).filters):
        _warm_up_without_filters()


def _import_model_here(architecture: str) -> None:
    """Give vLLM the model's class, or it would import all of itself in a subprocess to see it."""
    if registered := ModelRegistry.models.get(architecture):
        ModelRegistry.register_model(architecture, registered.load_model_cls())


def _warm_up_without_filters() -> None:
    """Leave the kernel for top-k and top-p to be compiled by the first request that has either.

    vLLM 0.36 would compile it as it starts, which takes longer than compiling a small model.
    """
    params = SamplingParams.for_sampler_warmup()
    params.top_k, params.top_p = 0, 1.0
    SamplingParams.for_sampler_warmup = staticmethod(params.clone)
    topk_topp_triton.register_warmups = lambda: None

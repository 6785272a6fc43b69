"""This module generates with vLLM, whose engine runs in this process and steps in `collect`."""

import copy
import hashlib
import json
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from vllm import EngineArgs, LLMEngine, SamplingParams, envs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemo_rl.emulation import is_emulated
from nemo_rl.errors import RunStopped, UserError, did_you_mean
from nemo_rl.generation.engine import EngineSpec, Group, Request, Response
from nemo_rl.generation.vllm import worker
from nemo_rl.generation.vllm.emulated_args import EmulatedEngineArgs
from nemo_rl.generation.vllm.lora import ADAPTER, lora_args
from nemo_rl.generation.vllm.prompt import to_prompt
from nemo_rl.generation.vllm.sample import Sample, with_logprobs
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.families import tower_of
from nemo_rl.tokenizer import load_tokenizer
from nemo_rl.weight_sync.manifest import Needs
from nemo_rl.weight_sync.receiver import Connector


def _engine_args(spec: EngineSpec) -> EngineArgs:
    """Return vLLM's arguments.

    The user's `vllm_kwargs` override the family's arguments, which override our defaults. Some
    arguments, such as `dtype` and `max_model_len`, are fixed by us or by the rest of the config. A
    key of `vllm_kwargs` is refused if it names a fixed argument, or if vLLM does not know it.
    """
    policy = spec.policy
    config, extra = policy.generation.vllm_cfg, policy.generation.vllm_kwargs
    precision = {"dtype": policy.engine_precision}
    if config.precision == "fp8":
        precision = {"dtype": "bfloat16", "quantization": "fp8"}
    fixed: dict[str, Any] = {
        **_model_args(spec.base_model),
        "tokenizer": str(spec.tokenizer_folder),
        "load_format": worker.LOAD_FORMAT,
        **precision,
        "kv_cache_dtype": config.kv_cache_dtype,
        "tensor_parallel_size": config.tensor_parallel_size,
        "gpu_memory_utilization": spec.allocation.memory_fraction / spec.allocation.engines,
        "max_model_len": policy.engine_length,
        "enforce_eager": config.enforce_eager,
        "enable_sleep_mode": spec.allocation.sleeps,
        # By default, vLLM's log-probabilities would ignore the temperature.
        "logprobs_mode": "processed_logprobs",
        # By default, vLLM would also apply the model's own sampling settings.
        "generation_config": "vllm",
        "enable_return_routed_experts": bool(spec.routed_layers),
        "weight_transfer_config": {"backend": worker.TRANSFER_BACKEND},
        "worker_extension_cls": f"{worker.__name__}.WorkerExtension",
        "distributed_executor_backend": "mp" if config.tensor_parallel_size > 1 else "uni",
    }
    if spec.takes_images:
        fixed["language_model_only"] = False
    elif tower_of(spec.base_model.config.parsed):
        fixed["language_model_only"] = True  # No sync sends a tower that the trainer leaves out.
        # Without this, vLLM prepares for Gemma3's images anyway, which rules out FlashAttention 3.
        fixed["hf_overrides"] = fixed["hf_overrides"] | {"is_mm_prefix_lm": False}
    known = {field.name for field in fields(EngineArgs)}
    for key in extra:
        if key not in known:
            raise UserError(f"vllm_kwargs has the unknown key {key}; {did_you_mean(key, known)}")
        if key in fixed:
            raise UserError(f"vllm_kwargs cannot set {key}, which the rest of the config decides")
    defaults: dict[str, Any] = {
        "skip_tokenizer_init": not (policy.generation.stop_strings or spec.takes_images),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "scheduling_policy": "priority" if spec.interleaves else "fcfs",
    }
    defaults |= lora_args(spec)
    if spec.takes_images:
        defaults |= {"limit_mm_per_prompt": {"video": 0}, "mm_processor_cache_gb": 0}
    if spec.allocation.cache_bytes:
        defaults["kv_cache_memory_bytes"] = spec.allocation.cache_bytes
    if spec.allocation.samples:
        defaults["max_num_seqs"] = spec.allocation.samples
        # vLLM's hybrid KV cache manager is off unless the model has recurrent state. It frees the
        # cache pages that have left a sliding window, which multiplies the scheduler's work.
        defaults["disable_hybrid_kv_cache_manager"] = not spec.base_model.config.costs.state_size
    args_class = EmulatedEngineArgs if is_emulated() else EngineArgs
    return args_class(**(defaults | dict(spec.base_model.config.family.vllm_args) | extra | fixed))


def _model_args(base_model: HfCheckpoint) -> dict[str, Any]:
    """Return the arguments that name the model. vLLM does not read its weights from there.

    vLLM knows some text models only as part of a multimodal model. For such a model, this writes a
    multimodal config.json whose `text_config` is the model's own config. The file goes into a
    folder in vLLM's cache, and vLLM is given that folder as the model.
    """
    config = base_model.config
    if config.family.vllm_wrapper is None or config.text is not config.parsed:
        return {"model": str(base_model.folder), "hf_overrides": config.changes}
    model_type, architecture = config.family.vllm_wrapper
    wrapped = {
        "model_type": model_type,
        "architectures": [architecture],
        "tie_word_embeddings": config.text.tie_word_embeddings,
        "text_config": config.raw,
    }
    # The folder is named by its content, since the path is in the key of vLLM's compilation cache.
    text = json.dumps(wrapped)
    folder = Path(envs.VLLM_CACHE_ROOT, "nemo_rl", hashlib.sha256(text.encode()).hexdigest())
    folder.mkdir(parents=True, exist_ok=True)
    staging_file = folder / uuid.uuid4().hex
    staging_file.write_text(text)
    staging_file.replace(folder / "config.json")
    return {"model": str(folder), "hf_overrides": {}}


class VllmEngine:
    """This `Engine` sends each sample to vLLM's core as a request of its own."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        config = spec.base_model.config
        if (config.lora or config.tower == "frozen") and not spec.allocation.sleeps:
            # After any other kind of reload, every sync would have to resend the frozen weights.
            os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
        # LLM_CLASS selects the batch limits of offline use. The default allows only 128 samples.
        self._engine = LLMEngine.from_engine_args(_engine_args(spec), UsageContext.LLM_CLASS)
        self._needs: list[Needs] = self._engine.collective_rpc(
            "prepare_for_syncs", args=(spec.base_model,)
        )
        self._adapter = ADAPTER if self._needs[0].adapted else None
        if spec.policy.generation.stop_strings:
            # We load the tokenizer ourselves: vLLM trusts the class that the folder names, which
            # may be wrong.
            self._tokenizer = load_tokenizer(spec.tokenizer_folder)
        self._samples: dict[str, Sample] = {}
        self._groups: dict[int, list[Response | None]] = {}
        self._submitted = 0
        self._random = np.random.default_rng()

    def submit(self, requests: list[Request], seed: int | None) -> None:
        engine = self._engine
        stop_strings = self._spec.policy.generation.stop_strings
        if seed is not None:
            self._random = np.random.default_rng(seed)
        for request in requests:
            prompt = to_prompt(request, self._spec)
            params = self._sampling_params(request)
            processed = engine.input_processor.process_inputs(
                "", prompt, params, ("generate",), lora_request=self._adapter
            )
            processed.priority = request.priority
            self._groups[request.id] = [None] * request.samples
            seeds = self._random.integers(2**63, size=request.samples).tolist()
            for index, sample_seed in enumerate(seeds):
                self._submitted += 1
                core_request = copy.copy(processed)
                core_request.request_id = core_request.external_req_id = str(self._submitted)
                core_request.sampling_params = copy.copy(processed.sampling_params)
                core_request.sampling_params.seed = sample_seed
                detokenizer = None
                if stop_strings:
                    detokenizer = IncrementalDetokenizer.from_new_request(
                        self._tokenizer, core_request
                    )
                self._samples[core_request.request_id] = Sample(request, index, detokenizer)
                engine.engine_core.add_request(core_request)

    def collect(self, seconds: float) -> list[Group]:
        core = self._engine.engine_core
        finished: list[Group] = []
        deadline = time.monotonic() + seconds
        while self._samples and not finished:
            for output, logprobs in with_logprobs(core.get_output()):
                sample = self._samples.get(output.request_id)
                if sample and (response := sample.extend(output, logprobs, self._spec)):
                    del self._samples[output.request_id]
                    if output.finish_reason is None:  # The core does not look for stop strings.
                        core.abort_requests([output.request_id])
                    responses = self._groups[sample.request.id]
                    responses[sample.index] = response
                    if all(responses):
                        del self._groups[sample.request.id]
                        finished.append(Group(sample.request.id, [*filter(None, responses)]))
            if time.monotonic() >= deadline:
                break
        return finished

    def needs(self) -> list[Needs]:
        return self._needs

    def connect(self, connectors: Sequence[Connector]) -> None:
        self._engine.collective_rpc("connect_for_syncs", args=(connectors,))

    def receive_weights(self, with_frozen: bool) -> list[str]:
        return self._update(with_frozen=with_frozen)

    def load_from_disk(self, weights: DiskWeights) -> list[str]:
        return self._update(from_disk=weights)

    def checksums(self) -> dict[str, int]:
        by_rank = self._engine.collective_rpc("checksums")
        return {name: hash(tuple(of_rank[name] for of_rank in by_rank)) for name in by_rank[0]}

    def sleep(self) -> None:
        self._engine.sleep(level=2)

    def wake_weights(self) -> None:
        self._engine.wake_up(["weights"])

    def wake_cache(self) -> None:
        self._engine.wake_up(["kv_cache"])

    def _update(self, **update: object) -> list[str]:
        """Replace the weights as `update` says, which vLLM passes to `worker._Update`."""
        engine = self._engine
        engine.collective_rpc("start_weight_update")
        engine.collective_rpc("update_weights", args=(update,))
        engine.collective_rpc("finish_weight_update")
        if not engine.reset_prefix_cache(reset_running_requests=True):
            raise RunStopped("vLLM would not drop the prefixes that it cached under old weights")
        engine.reset_encoder_cache()
        return [name for names in engine.collective_rpc("unset_weights") for name in names]

    def _sampling_params(self, request: Request) -> SamplingParams:
        stop_strings = self._spec.policy.generation.stop_strings
        return SamplingParams(
            max_tokens=request.max_new_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            top_k=request.sampling.top_k or 0,
            stop_token_ids=self._spec.stop_token_ids,
            ignore_eos=True,  # Only `stop_token_ids` may end a sample.
            stop=stop_strings,
            detokenize=bool(stop_strings),
            skip_special_tokens=False,
            logprobs=0,
        )


ENGINE = VllmEngine

"""This module generates with vLLM, whose engine runs in this process and steps in `collect`."""

import copy
import os
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from vllm import LLMEngine, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemo_rl.errors import RunStopped, UserError
from nemo_rl.generation.engine import Collected, EngineSpec, Group, Request, Response
from nemo_rl.generation.vllm.arguments import engine_args
from nemo_rl.generation.vllm.lora import ADAPTER
from nemo_rl.generation.vllm.prompt import to_prompt
from nemo_rl.generation.vllm.sample import Sample, with_logprobs
from nemo_rl.generation.vllm.start_up import shorten_start_up
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.models.layer_inputs import LayerInputs
from nemo_rl.tokenizer import load_tokenizer
from nemo_rl.weight_sync.manifest import Needs
from nemo_rl.weight_sync.receiver import Connector


class VllmEngine:
    """This `Engine` sends each sample to vLLM's core as a request of its own."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        config = spec.base_model.config
        if (config.lora or config.tower == "frozen") and not spec.allocation.sleeps:
            # After any other kind of reload, every sync would have to resend the frozen weights.
            os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
        arguments = engine_args(spec)
        shorten_start_up(spec)
        # LLM_CLASS selects the batch limits of offline use. The default allows only 128 samples.
        self._engine = LLMEngine.from_engine_args(arguments, UsageContext.LLM_CLASS)
        if (length := self._engine.model_config.max_model_len) < spec.policy.engine_length:
            # vLLM 0.36 does this for an MTP head whose positions it cannot extend.
            raise UserError(
                f"vLLM would cut samples off at {length} tokens, the limit of its draft; lower "
                "policy.max_total_sequence_length and any vllm_cfg.max_model_len, or remove "
                "vllm_kwargs.speculative_config"
            )
        self._needs: list[Needs] = self._engine.collective_rpc(
            "prepare_for_syncs", args=(spec.base_model,)
        )
        self._adapter = ADAPTER if self._needs[0].adapted else None
        self._samples: dict[str, Sample] = {}
        self._groups: dict[int, list[Response | None]] = {}
        self._finished: list[Group] = []
        self._submitted = 0
        self._random = np.random.default_rng()

    def submit(self, requests: list[Request], seed: int | None) -> None:
        engine = self._engine
        scheduled = engine.engine_core.engine_core.scheduler.requests
        if seed is not None:
            self._random = np.random.default_rng(seed)
        for request in requests:
            prompt = to_prompt(request, self._spec)
            params = self._sampling_params(request)
            processed = engine.input_processor.process_inputs(
                "", prompt, params, ("generate",), lora_request=self._adapter
            )
            processed.priority = request.priority
            stop_strings = self._spec.stop_strings(request)
            self._groups[request.id] = [None] * request.samples
            random = self._random if request.seed is None else np.random.default_rng(request.seed)
            seeds = random.integers(2**63, size=request.samples).tolist()
            for index, sample_seed in enumerate(seeds):
                self._submitted += 1
                core_request = _with_params(processed, seed=sample_seed)
                core_request.request_id = core_request.external_req_id = str(self._submitted)
                detokenizer = None
                if stop_strings:
                    # Only our detokenizer may see these. vLLM would ask for a tokenizer of its own,
                    # and under TP its workers check each request again as they unpickle it.
                    detokenizer = IncrementalDetokenizer.from_new_request(
                        self._tokenizer, _with_params(core_request, stop=stop_strings)
                    )
                engine.engine_core.add_request(core_request)
                # An output has these counts only if vLLM ends the sample, so not at a stop string.
                drafts = scheduled[core_request.request_id].spec_decode_metrics
                self._samples[core_request.request_id] = Sample(request, index, detokenizer, drafts)

    def collect(self, seconds: float) -> Collected:
        deadline = time.monotonic() + seconds
        steps = 0
        while self._samples and not self._finished:
            steps += self._step()
            if time.monotonic() >= deadline:
                break
        finished, self._finished = self._finished, []
        return Collected(finished, steps, len(self._samples))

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

    def record_layers(self, tokens: int) -> None:
        self._engine.collective_rpc("record_layers", args=(tokens,))

    def recorded_layers(self) -> LayerInputs:
        recorded: LayerInputs = self._engine.collective_rpc("recorded_layers")[0]
        return recorded

    def sleep(self) -> None:
        self._finish_queued_steps()
        self._engine.sleep(level=2)

    def wake_weights(self) -> None:
        self._engine.wake_up(["weights"])

    def wake_cache(self) -> None:
        self._engine.wake_up(["kv_cache"])

    def _step(self) -> bool:
        """Step vLLM's core, and move each group that it completes to `_finished`.

        Return whether the step gave any output. One that vLLM only scheduled ahead gives none.
        """
        core = self._engine.engine_core
        step = core.get_output()
        for output, logprobs in with_logprobs(step):
            sample = self._samples.get(output.request_id)
            if sample and (response := sample.extend(output, logprobs, self._spec)):
                del self._samples[output.request_id]
                if output.finish_reason is None:  # The core does not look for stop strings.
                    core.abort_requests([output.request_id])
                responses = self._groups[sample.request.id]
                responses[sample.index] = response
                if all(responses):
                    del self._groups[sample.request.id]
                    self._finished.append(Group(sample.request.id, [*filter(None, responses)]))
        return bool(step.outputs)

    def _finish_queued_steps(self) -> None:
        """Take the outputs of the steps that vLLM has scheduled ahead, and schedule no more.

        There may be such a step even after the last sample has ended. With router replay, vLLM 0.36
        fails if its caches are emptied while one is queued.
        """
        core = self._engine.engine_core.engine_core
        if not core.batch_queue:
            return
        core.pause_scheduler("keep", clear_cache=False)
        while core.batch_queue:
            self._step()
        core.resume_scheduler()

    def _update(self, **update: object) -> list[str]:
        """Replace the weights as `update` says, which vLLM passes to `worker._Update`."""
        self._finish_queued_steps()
        engine = self._engine
        engine.collective_rpc("start_weight_update")
        engine.collective_rpc("update_weights", args=(update,))
        engine.collective_rpc("finish_weight_update")
        if not engine.reset_prefix_cache(reset_running_requests=True):
            raise RunStopped("vLLM would not drop the prefixes that it cached under old weights")
        engine.reset_encoder_cache()
        return [name for names in engine.collective_rpc("unset_weights") for name in names]

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer is loaded at the first stop string, since nothing else needs it.

        We load it ourselves: vLLM trusts the class that the folder names, which may be wrong.
        """
        return load_tokenizer(self._spec.tokenizer_folder)

    def _sampling_params(self, request: Request) -> SamplingParams:
        return SamplingParams(
            max_tokens=request.max_new_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            top_k=request.sampling.top_k or 0,
            stop_token_ids=self._spec.stop_token_ids,
            ignore_eos=True,  # Only `stop_token_ids` may end a sample.
            detokenize=False,
            skip_special_tokens=False,
            logprobs=0,
        )


def _with_params(request: Any, **changes: object) -> Any:
    """Copy a request for vLLM's core, with `changes` to its sampling parameters."""
    copied = copy.copy(request)
    copied.sampling_params = copy.copy(request.sampling_params)
    for name, value in changes.items():
        setattr(copied.sampling_params, name, value)
    return copied


ENGINE = VllmEngine

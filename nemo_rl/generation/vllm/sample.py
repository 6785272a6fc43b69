"""This module puts one sample together from the outputs of vLLM's core.

It replaces vLLM's output processor, which makes several objects for each token. That matters
because the CPU limits the speed of rollouts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import EngineSpec, Request, Response


def with_logprobs(step: EngineCoreOutputs) -> Iterator[tuple[EngineCoreOutput, list[float]]]:
    """Yield each request's output of one step, with the log-probabilities of its new tokens."""
    packed = step.packed_logprobs
    # At each position, the sampled token's entry comes first.
    logprobs = [] if packed is None else packed.logprobs[:, 0].tolist()
    starts = [0] * len(step.outputs) if packed is None else packed.cu_num_generated_tokens
    for output, start in zip(step.outputs, starts, strict=True):
        yield output, logprobs[start : start + len(output.new_token_ids)]


@dataclass(slots=True)
class Sample:
    """This holds what vLLM has generated so far for one sample of a request."""

    request: Request
    index: int
    """This is the sample's position in its group."""
    detokenizer: IncrementalDetokenizer | None
    """This is only used to look for stop strings."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)

    def extend(
        self, output: EngineCoreOutput, logprobs: list[float], spec: EngineSpec
    ) -> Response | None:
        """Append `output`. Return the response if the sample has ended, and otherwise None.

        A stop string ends it too. This raises `RunStopped` if vLLM ended it for any reason but a
        stop or a length limit, or if experts that router replay needs are missing.
        """
        reason, tokens = output.finish_reason, output.new_token_ids
        if reason is not None and reason not in (FinishReason.STOP, FinishReason.LENGTH):
            raise RunStopped(f"vLLM ended a sample early, with the reason {reason}")
        if not tokens:
            return None
        self.tokens += tokens
        self.logprobs += logprobs
        if output.routed_experts is not None:
            self.experts.append(output.routed_experts)
        if self.detokenizer and self.detokenizer.update(tokens, reason == FinishReason.STOP):
            reason = FinishReason.STOP
        if reason is None:
            return None
        experts = self._chosen_experts(spec) if spec.routed_layers else None
        truncated = reason != FinishReason.STOP
        sampled = np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32)
        return Response(*sampled, truncated, experts)

    def _chosen_experts(self, spec: EngineSpec) -> np.ndarray:
        """Return the experts [inputs, routed_layers, top_k], or stop the run if any are missing.

        `inputs` counts the prompt and all sampled tokens but the last.

        vLLM 0.36 reports zeros for any block whose choices it did not capture. A router never
        chooses one expert twice for a token, so the experts count as missing if any token's first
        two are equal. With a top_k of 1, such zeros go unnoticed.
        """
        if sum(map(len, self.experts)) == len(self.request.prompt) + len(self.tokens) - 1:
            experts: np.ndarray = np.concatenate(self.experts)[:, spec.routed_layers]
            if experts.shape[2] == 1 or (experts[..., 0] != experts[..., 1]).all():
                return experts.astype(spec.expert_dtype)
        raise RunStopped(
            "vLLM did not report the experts that it chose for every token; leave "
            "vllm_kwargs.moe_backend at triton, or set policy.router_replay.enabled=false"
        )

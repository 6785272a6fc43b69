"""This module puts one sample together from the outputs of vLLM's core.

It replaces vLLM's output processor, which makes several objects for each token. That matters
because the CPU limits the speed of rollouts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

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
    drafts: RequestSpecDecodeMetrics | None = None
    """Under speculative decoding, vLLM's scheduler counts the sample's draft tokens in this."""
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
        length = self._length_at_stop_string(tokens, reason) if self.detokenizer else None
        if length is None and reason is None:
            return None
        truncated = length is None and reason != FinishReason.STOP
        length = length or len(self.tokens)
        experts = None
        if spec.routed_layers:
            experts = self._chosen_experts(spec)[: len(self.request.prompt) + length - 1]
        return Response(
            np.array(self.tokens[:length], np.int32),
            np.array(self.logprobs[:length], np.float32),
            truncated,
            experts,
            *self._count_drafts(),
        )

    def _length_at_stop_string(self, new: list[int], reason: FinishReason | None) -> int | None:
        """Return the sample's length up to the first of `new` that completes a stop string, if any.

        A speculative step gives several tokens, so there may be more after that one.
        """
        assert self.detokenizer
        for length, token in enumerate(new, len(self.tokens) - len(new) + 1):
            is_end_token = reason == FinishReason.STOP and length == len(self.tokens)
            if self.detokenizer.update([token], is_end_token):
                return length
        return None

    def _count_drafts(self) -> tuple[int, int]:
        """Return how many draft tokens the policy scored, and how many of them it accepted."""
        if self.drafts is None:
            return 0, 0
        accepted = sum(count * steps for count, steps in enumerate(self.drafts.histogram))
        return self.drafts.num_verified_tokens, accepted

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

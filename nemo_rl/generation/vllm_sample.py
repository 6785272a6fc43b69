"""One sample, as it comes from vLLM's core.

vLLM's own output processor would make several objects a token, and the host limits rollouts.
"""

from dataclasses import dataclass, field

import numpy as np
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Response


@dataclass(slots=True)
class Sample:
    group: int
    place: int
    text: IncrementalDetokenizer | None
    """Only to look for stop strings."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[np.ndarray] = field(default_factory=list)

    def extend(self, output: EngineCoreOutput) -> Response | None:
        """The response, if `output` ends it."""
        reason, tokens = output.finish_reason, output.new_token_ids
        if reason is not None and reason not in (FinishReason.STOP, FinishReason.LENGTH):
            raise RunStopped(f"vLLM ended a sample early, with the reason {reason}")
        if not tokens:
            return None
        self.tokens += tokens
        self.logprobs.append(output.new_logprobs.logprobs)
        if self.text and self.text.update(tokens, reason == FinishReason.STOP):
            reason = FinishReason.STOP
        if reason is None:
            return None
        # At each position, the sampled token's entry comes first.
        logprobs = np.concatenate(self.logprobs, dtype=np.float32)[:, 0]
        return Response(np.array(self.tokens, np.int32), logprobs, reason != FinishReason.STOP)

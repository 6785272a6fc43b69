"""This module reads `vllm_kwargs.speculative_config`, and refuses what would not be exact.

In speculative decoding, a cheap *draft* guesses the next few tokens, and the policy scores them all
in one pass. vLLM's standard rejection sampler keeps or replaces each guess so that every token has
the policy's own distribution, and reports the policy's log-probabilities. So a poor draft costs
only time. vLLM also has samplers that give up that guarantee, and drafts whose weights nothing here
would load, so only the keys of `Speculation` are passed on.
"""

from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import ValidationError, field_validator, model_validator

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.section import Count, Natural, Section, message_of
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.mtp import MODELS_WITH_MTP

_KEY = "policy.generation.vllm_kwargs.speculative_config"
# Each of these arguments of vLLM's engine would set a key of its `speculative_config`.
_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


class Speculation(Section):
    """These are the keys of vLLM's `speculative_config` that a run may set."""

    method: Literal["ngram", "ngram_gpu", "mtp"]
    """vLLM 0.36 treats `ngram` and `ngram_gpu` alike."""
    num_speculative_tokens: Count
    num_speculative_tokens_per_batch_size: list[tuple[Count, Count, Natural]] | None = None
    """Each entry gives the tokens to draft while from so many to so many samples are running."""
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None
    draft_sample_method: Literal["greedy", "probabilistic"] | None = None
    rejection_sample_method: str = "standard"

    @property
    def uses_mtp(self) -> bool:
        return self.method == "mtp"

    @field_validator("rejection_sample_method")
    @classmethod
    def _is_exact(cls, method: str) -> str:
        if method in ("synthetic", "fly"):
            raise ValueError("it keeps tokens that the policy would not have sampled; remove it")
        if method != "standard":
            raise ValueError("only standard is tested to keep the policy's distribution; remove it")
        return method

    @field_validator("num_speculative_tokens_per_batch_size")
    @classmethod
    def _has_ordered_ranges(cls, entries: list[tuple[int, int, int]] | None) -> Any:
        if entries is None:
            return None
        ranges = sorted(entry[:2] for entry in entries)
        overlaps = any(before[1] >= after[0] for before, after in pairwise(ranges))
        if not ranges or ranges[0][0] != 1 or overlaps or any(low > high for low, high in ranges):
            raise ValueError(
                "write [fewest samples, most samples, tokens] for ranges that start at 1 and do "
                "not overlap, such as [[1, 32, 3], [33, 1024, 0]]"
            )
        return entries

    @model_validator(mode="after")
    def _keys_suit_the_method(self) -> Self:
        shortest, longest = self.prompt_lookup_min, self.prompt_lookup_max
        if self.uses_mtp and (shortest or longest):
            raise ValueError("prompt_lookup_min and prompt_lookup_max are only for method=ngram")
        if not self.uses_mtp and self.draft_sample_method == "probabilistic":
            raise ValueError("draft_sample_method=probabilistic is only for method=mtp")
        if shortest and longest and shortest > longest:
            raise ValueError(f"prompt_lookup_min={shortest} is above prompt_lookup_max={longest}")
        return self


def speculation_of(config: GenerationConfig) -> Speculation | None:
    """Return how vLLM is to speculate, or None if it is not. Refuse any other way of asking."""
    for shorthand, key in _SHORTHANDS.items():
        if config.vllm_kwargs.get(shorthand) is not None:
            raise UserError(f"vllm_kwargs cannot set {shorthand}; set {_KEY}.{key}")
    given = config.vllm_kwargs.get("speculative_config")
    if given is None:
        return None
    try:
        return Speculation.model_validate(given)
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None


def _explain(problem: Any) -> str:
    name = ".".join([_KEY, *map(str, problem["loc"])])
    message = message_of(problem)
    if problem["type"] == "missing":
        return f"{name} is required"
    if problem["type"] == "extra_forbidden":
        return f"{name} is not supported; the keys are {', '.join(Speculation.model_fields)}"
    if problem["type"] == "model_type":
        return f"{name} must be a map, such as {{method: ngram, num_speculative_tokens: 3}}"
    if problem["loc"] == ("method",):
        message = "a draft must come from n-grams or the model's own MTP head; use ngram or mtp"
    return f"{name}={problem['input']}: {message}" if problem["loc"] else f"{name}: {message}"


def check_speculation(config: GenerationConfig, model: ModelConfig) -> None:
    """Refuse speculation that is not exact, or that needs a head which `model` does not declare."""
    speculation = speculation_of(config)
    if speculation and speculation.uses_mtp and model.mtp_costs is None:
        raise UserError(
            f"{_KEY}.method=mtp needs {MODELS_WITH_MTP}, and this {model.parsed.model_type} model "
            "is none of those; use method=ngram"
        )


def check_mtp_weights(config: GenerationConfig, base_model: HfCheckpoint) -> None:
    """Refuse to draft with an MTP head whose weights cannot be read from the model's files."""
    speculation = speculation_of(config)
    if not (speculation and speculation.uses_mtp):
        return
    if not base_model.mtp_names:
        raise UserError(
            f"{_KEY}.method=mtp needs the MTP head's weights, and the model in {base_model.folder} "
            "has no tensor named mtp.*; use method=ngram"
        )
    next(base_model.read_mtp())  # A step folder may have lost the base model that holds them.

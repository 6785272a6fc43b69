"""Why a trainer and a generator disagree, worked out by trying each cause in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.losses.grpo import mismatch_sums
from nemo_rl.sampling import Sampling

Logprobs = Callable[[Batch, Sampling], Tensor]
"""The trainer's, of the batch's targets."""

_ROUNDING = {"float32": 1e-6, "bfloat16": 2e-3, "fp8": 2e-2}
"""The largest gen_kl_error that is put down to each precision."""
_EXPLAINED = 0.25  # A cause is named if removing it leaves at most this share of the error.
_IMPROVED = 0.75  # The same for sampling settings, where the error could pass for rounding.
_BY_CHANCE = 0.05  # The share of that rounding which the best of many settings may remove anyway.
_LUCKY_TOKENS = 4  # In a short batch it may remove more: the rounding of this many tokens.
_SAMPLES_TO_FIT = 8
_MOST_NAMED = 12
_CANDIDATES: dict[str, Sequence[float | None]] = {
    "temperature": [it / 10 for it in range(1, 16)] + [2.0],
    "top_p": [1.0, 0.99, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5],
    "top_k": [None, 5, 10, 20, 40, 50, 64, 100],
}


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    evidence: str

    @property
    def is_healthy(self) -> bool:
        return self.cause == "rounding"


def wrong_weights(names: Sequence[str], how: str) -> Diagnosis:
    listed = [f"  {name}" for name in names[:_MOST_NAMED]]
    listed += [f"  and {len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED)
    head = f"After a sync, {len(names)} of the generator's tensors {how}:"
    return Diagnosis("weights", "\n".join([head, *listed]))


def kl_error(logprobs: Logprobs, batch: Batch, sampling: Sampling) -> float:
    assert batch.generation_logprobs is not None
    sums = mismatch_sums(logprobs(batch, sampling), batch.generation_logprobs)
    return float(sums["gen_kl_error"] / sums["compared_tokens"])


def diagnose(
    logprobs: Logprobs, batch: Batch, sampling: Sampling, error: float, precision: str
) -> Diagnosis:
    """For weights that are right. `error` is the run's, and `batch` has any chosen experts."""
    rounding = _ROUNDING[precision]
    replayed = error if batch.experts is None else kl_error(logprobs, batch, sampling)
    assert batch.generation_logprobs is not None
    chance = rounding * max(_BY_CHANCE, _LUCKY_TOKENS / len(batch.generation_logprobs))
    # A mild filter, such as top_p=0.95, does less than rounding in bfloat16 may.
    if replayed > max(chance, _ROUNDING["float32"]):
        stride = max(len(batch) // _SAMPLES_TO_FIT, 1)
        fitted = _best_fit(logprobs, batch.select(range(0, len(batch), stride)), sampling)
        allowed = min(max(rounding, _EXPLAINED * replayed), _IMPROVED * replayed, replayed - chance)
        if (left := kl_error(logprobs, batch, fitted)) <= allowed:
            return Diagnosis(
                "sampling settings",
                f"The config asks for {_shown(sampling)}.\nThe generator's probabilities are "
                f"nearer to {_shown(fitted)}, which leaves {left:.3g}.\nLook for what else sets "
                "them: policy.generation.vllm_kwargs, a logits processor or a plugin.",
            )
    if error <= rounding:
        return Diagnosis("rounding", f"Up to {rounding:g} is to be expected in {precision}.")
    if replayed <= max(rounding, _EXPLAINED * error):
        return Diagnosis(
            "expert routing",
            f"With the experts that the generator chose, the trainer's error is {replayed:.3g}.\n"
            "Set policy.router_replay.enabled=true.",
        )
    routing = "" if batch.experts is None else f" The generator's experts leave {replayed:.3g}."
    return Diagnosis(
        "unexplained",
        f"The weights are right, no sampling settings fit, and {precision} explains up to "
        f"{rounding:g}.{routing}\nThe two may compute different functions. Try without "
        "hf_config_overrides, vllm_kwargs or FP8, or with the other policy.generation.backend.",
    )


def _best_fit(logprobs: Logprobs, batch: Batch, start: Sampling) -> Sampling:
    """One setting at a time, until none improves."""
    errors = {it: kl_error(logprobs, batch, it) for it in {start, Sampling()}}
    best, before = min(errors, key=errors.__getitem__), None
    while best != before:
        before = best
        for setting in _CANDIDATES:
            for trial in _varied(best, setting):
                errors[trial] = errors.get(trial) or kl_error(logprobs, batch, trial)
            best = min(errors, key=errors.__getitem__)
    return best


def _varied(sampling: Sampling, setting: str) -> Iterator[Sampling]:
    """With each value, beside the present filters and in their place: one can pass for another."""
    for value in _CANDIDATES[setting]:
        for others in (sampling, Sampling(sampling.temperature)):
            yield replace(others, **{setting: value})  # type: ignore[arg-type]


def _shown(sampling: Sampling) -> str:
    top_k = sampling.top_k or "null"
    return f"temperature={sampling.temperature:g} top_p={sampling.top_p:g} top_k={top_k}"

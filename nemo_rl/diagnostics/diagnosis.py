"""This module tries known causes in turn, to explain why a trainer and a generator disagree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.losses.mismatch import mismatch_sums
from nemo_rl.sampling import Sampling

TrainerLogprobs = Callable[[Batch, Sampling], Tensor]
"""This function returns the trainer's log-probabilities of a batch's targets."""

# This is the largest gen_kl_error that is put down to rounding in each precision.
_ROUNDING = {"float32": 1e-6, "bfloat16": 2e-3, "fp8": 2e-2}
# A cause is named if removing it leaves at most this fraction of the error.
_EXPLAINED = 0.25
# Sampling settings are named even if they leave up to this larger fraction of the error, provided
# that what is left is small enough to be rounding.
_IMPROVED = 0.75
# The best of many sampling settings removes some rounding error by chance: `_BY_CHANCE` of the
# `_ROUNDING` limit, or the share of `_LUCKY_TOKENS` tokens in it if that is more. A setting must
# remove more than that to be named.
_BY_CHANCE = 0.05
_LUCKY_TOKENS = 4
_SAMPLES_TO_FIT = 8
_MOST_NAMED = 12
_CANDIDATES: dict[str, Sequence[float | None]] = {
    "temperature": [tenths / 10 for tenths in range(1, 16)] + [2.0],
    "top_p": [1.0, 0.99, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5],
    "top_k": [None, 5, 10, 20, 40, 50, 64, 100],
}


@dataclass(frozen=True)
class Diagnosis:
    """A diagnosis names a cause in a word or two, and gives the evidence for it."""

    cause: str
    evidence: str

    @property
    def is_healthy(self) -> bool:
        return self.cause == "rounding"

    @property
    def is_unexplained(self) -> bool:
        return self.cause == "unexplained"


def wrong_weights(names: Sequence[str], how: str) -> Diagnosis:
    """Return a diagnosis that the generator's tensors `names` are wrong. `how` says in what way."""
    listed = [f"  {name}" for name in names[:_MOST_NAMED]]
    if len(names) > _MOST_NAMED:
        listed.append(f"  and {len(names) - _MOST_NAMED} more")
    head = f"After a sync, {len(names)} of the generator's tensors {how}:"
    return Diagnosis("weights", "\n".join([head, *listed]))


def kl_error(logprobs: TrainerLogprobs, batch: Batch, sampling: Sampling) -> float:
    """Return the mean gen_kl_error of `batch`, if the trainer assumes `sampling`."""
    sums = mismatch_sums(logprobs(batch, sampling), batch["generation_logprobs"])
    return float(sums["gen_kl_error"] / sums["compared_tokens"])


def diagnose(
    logprobs: TrainerLogprobs, batch: Batch, sampling: Sampling, error: float, precision: str
) -> Diagnosis:
    """Explain `error`, the run's gen_kl_error, given that the generator's weights are right.

    The cause is the first of these that fits: "sampling settings", "rounding", "expert routing" and
    "unexplained". `batch` holds the experts that the generator chose, if it reports them.
    """
    has_experts = "routed_experts" in batch
    rounding = _ROUNDING[precision]
    replayed = kl_error(logprobs, batch, sampling) if has_experts else error
    chance = rounding * max(_BY_CHANCE, _LUCKY_TOKENS / batch.num_targets)
    # Sampling is tried first, since a mild filter such as top_p=0.95 can pass for rounding.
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
    routing = f" The generator's experts leave {replayed:.3g}." if has_experts else ""
    return Diagnosis(
        "unexplained",
        f"The weights are right, no sampling settings fit, and {precision} explains up to "
        f"{rounding:g}.{routing}\nThe two may compute different functions. Try without "
        "hf_config_overrides, vllm_kwargs or FP8, or with the other policy.generation.backend.",
    )


def _best_fit(logprobs: TrainerLogprobs, batch: Batch, start: Sampling) -> Sampling:
    """Return the sampling settings that give `batch` the lowest gen_kl_error of those tried.

    The search changes one setting at a time, and ends when no change lowers the error.
    """
    errors = {trial: kl_error(logprobs, batch, trial) for trial in {start, Sampling()}}
    best = min(errors, key=errors.__getitem__)
    before = None
    while best != before:
        before = best
        for setting in _CANDIDATES:
            for trial in _varied(best, setting):
                errors[trial] = errors.get(trial) or kl_error(logprobs, batch, trial)
            best = min(errors, key=errors.__getitem__)
    return best


def _varied(sampling: Sampling, setting: str) -> Iterator[Sampling]:
    """Yield two trials for each candidate value of `setting`, for `_best_fit` to compare.

    The first trial keeps the other settings of `sampling`. The second keeps only its temperature,
    and turns off top-k and top-p before it applies the candidate. Top-k and top-p can look alike,
    so `_best_fit` must be able to drop one that it chose wrongly.
    """
    for value in _CANDIDATES[setting]:
        for others in (sampling, Sampling(sampling.temperature)):
            yield replace(others, **{setting: value})  # type: ignore[arg-type]


def _shown(sampling: Sampling) -> str:
    top_k = sampling.top_k or "null"
    return f"temperature={sampling.temperature:g} top_p={sampling.top_p:g} top_k={top_k}"
